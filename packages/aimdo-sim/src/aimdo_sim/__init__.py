"""aimdo's plugin for a simulated device. Nothing here is public: set AIMDO_BACKEND=sim."""

from pathlib import Path

from aimdo_core.plugin import Plugin, Runtime


def _make_runtime() -> Runtime:
    from ._runtime import SimRuntime

    return SimRuntime()


plugin = Plugin("sim", "0.1.0+src", Path(__file__).with_name("libaimdo_sim.so"), _make_runtime)
