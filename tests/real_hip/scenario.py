"""Runs a test in a process of its own, with the stand-in preloaded."""

import os
import sys
from pathlib import Path

import aimdo_rocm
from drivers.scenario import perform, run_logged

from .topology import write_topology

VRAM_BYTES, HEADROOM_BYTES = 512 << 20, 32 << 20


def _launch(module, name, environment, folder):
    built = Path(os.environ["REAL_HIP"])
    libraries = (built / "runtime.so").resolve().parent
    write_topology(folder / "topology", VRAM_BYTES)
    variables = os.environ | {
        "AIMDO_BACKEND": "rocm",
        "AIMDO_HEADROOM": str(HEADROOM_BYTES),
        "LD_PRELOAD": str(built / "stand_in.so"),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "STAND_IN_TOPOLOGY": str(folder / "topology"),
        "STAND_IN_VRAM_BYTES": str(VRAM_BYTES),
    }
    # A runtime that comes with a newer C library needs that library's loader.
    loader = libraries / "ld-linux-x86-64.so.2"
    start = [loader, "--library-path", libraries] if loader.exists() else []
    command = [*start, sys.executable, "-m", __name__, module, name]
    return run_logged(command, variables | environment, folder)


def scenario(exit_code=0, **environment):
    """The test gets a RealRig. It may be a scenario already, from here or from tests/drivers."""

    def decorate(function):
        pytest = sys.modules.get("pytest")
        if not pytest:
            return function
        function = getattr(function, "body", function)

        @pytest.mark.real_hip
        def test(tmp_path):
            code, log = _launch(function.__module__, function.__name__, environment, tmp_path)
            assert code == exit_code, log

        test.body = function
        return test

    return decorate


def main(module, name):
    from .rig import RealRig
    from .runtime import RealHipRuntime

    vars(aimdo_rocm.plugin)["_runtime"] = RealHipRuntime()
    perform(RealRig(), module, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
