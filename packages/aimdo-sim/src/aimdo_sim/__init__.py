"""aimdo's plugin for a simulated device. Nothing here is public: set AIMDO_BACKEND=sim."""

from aimdo_core import VERSION
from aimdo_core.backend.plugin import Plugin, library_beside
from aimdo_core.backend.runtime import Runtime


def _make_runtime() -> Runtime:
    from ._runtime import SimRuntime

    return SimRuntime()


plugin = Plugin("sim", VERSION, library_beside(__file__), _make_runtime)
