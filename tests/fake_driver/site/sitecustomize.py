"""In each process that the tests start, a fake runtime replaces a GPU build of torch."""

import ctypes
import importlib
import os
import sys
import types
from pathlib import Path


def _make_runtime():
    sys.path.append(str(Path(__file__).parents[2]))
    return importlib.import_module("fake_driver.runtime").FakeDriverRuntime()


if os.environ.get("FAKE_DRIVER"):
    _module = sys.modules["aimdo_core.backend.gpu_runtime"] = types.ModuleType(
        "aimdo_core.backend.gpu_runtime"
    )
    _module.TorchGpu = _make_runtime
    if os.name == "nt":
        ctypes.CDLL(str(Path(os.environ["FAKE_DRIVER"], "bcryptprimitives.dll")))
        importlib.import_module("listed_stat").use_below(sys.prefix, Path(__file__).parents[3])
