"""Puts the dress in the place of a GPU build of torch, in every process that the tests start."""

import importlib
import os
import sys
import types
from pathlib import Path


def _make_runtime():
    sys.path.append(str(Path(__file__).parents[2]))
    return importlib.import_module("dress.runtime").DressedRuntime()


if os.environ.get("DRESS"):
    _module = sys.modules["aimdo_core.backend.gpu_runtime"] = types.ModuleType(
        "aimdo_core.backend.gpu_runtime"
    )
    _module.TorchGpu = _make_runtime
