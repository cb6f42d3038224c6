"""Runs an unmodified ComfyUI on aimdo: `python -m aimdo_comfyui main.py`."""

import importlib as _importlib
import importlib.util as _util
import sys as _sys
from functools import partial as _partial
from pathlib import Path as _Path

from aimdo_core.base import patching as _patching
from aimdo_core.base.errors import BackendError as _BackendError

from . import _comfy, _kernels, _session

__all__ = ["install"]

_NAME = "comfy_aimdo"
# ComfyUI's requirements reinstall comfy-aimdo over anything at the top level under its name.
_SOURCE = str(_Path(__file__).with_name("_interface") / "__init__.py")


def install(
    *,
    compress: bool | None = None,
    engine: bool = True,
    kernels: bool = False,
    replace: bool = False,
) -> None:
    """Makes `import comfy_aimdo` give aimdo's, whether comfy-aimdo is installed or not.

    Only the first call counts.

    Args:
        compress: whether to pack a diffusion model's bfloat16 weights, as for `aimdo.offload`.
        engine: if False, ComfyUI decides what streams, as it does on comfy-aimdo.
        kernels: also uses aimdo-kernels, which may change the last bits of results.
        replace: takes over from a comfy-aimdo that is imported already, and has no GPU yet.
    """
    imported = _sys.modules.get(_NAME)
    if getattr(imported, "__file__", None) == _SOURCE:
        return
    control = _sys.modules.get(f"{_NAME}.control")
    if imported and (not replace or getattr(control, "devctxs", None)):
        raise _BackendError(
            "comfy-aimdo has been imported already, so aimdo cannot take its place. Start ComfyUI "
            "with `python -m aimdo_comfyui main.py`, or call install() before importing ComfyUI."
        )
    spec = _util.spec_from_file_location(_NAME, _SOURCE)
    assert spec
    ours = _util.module_from_spec(spec)
    _session.after_attaching.append(_partial(_join_comfyui, compress, engine))
    if kernels:
        _patching.install(_kernels.PATCHES)
    if not imported:
        _sys.modules[_NAME] = ours
        return
    if control and control.lib is not None:
        control.deinit()
    for name in [name for name in _sys.modules if name.startswith(f"{_NAME}.")]:
        del _sys.modules[name]
    # In place, since ComfyUI's main.py holds the package.
    vars(imported).clear()
    vars(imported).update(vars(ours))
    _importlib.import_module(f"{_NAME}.control").init(simple_vram_headroom=_comfy.reserved_vram())


def _join_comfyui(compress: bool | None, engine: bool) -> None:
    """By now ComfyUI has imported torch and its own modules, and has loaded no model."""
    if not _comfy.is_running():
        return
    from . import _report

    _patching.install(_report.PATCHES)
    if engine:
        from ._engine import hooks

        hooks.install(compress=compress)
