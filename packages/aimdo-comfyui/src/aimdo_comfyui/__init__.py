"""Runs an unmodified ComfyUI on aimdo: `python -m aimdo_comfyui main.py`."""

import importlib.util as _util
import sys as _sys
from pathlib import Path as _Path

from aimdo_core.base.errors import BackendError as _BackendError

__all__ = ["install"]

_NAME = "comfy_aimdo"
# ComfyUI's requirements reinstall comfy-aimdo over anything at the top level under its name.
_SOURCE = str(_Path(__file__).with_name("_interface") / "__init__.py")


def install() -> None:
    """Makes `import comfy_aimdo` give aimdo's, whether comfy-aimdo is installed or not."""
    if _NAME in _sys.modules:
        if getattr(_sys.modules[_NAME], "__file__", None) == _SOURCE:
            return
        raise _BackendError(
            "comfy-aimdo has been imported already, so aimdo cannot take its place. Start ComfyUI "
            "with `python -m aimdo_comfyui main.py`, or call install() before importing ComfyUI."
        )
    spec = _util.spec_from_file_location(_NAME, _SOURCE)
    assert spec
    _sys.modules[_NAME] = _util.module_from_spec(spec)
