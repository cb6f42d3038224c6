"""Turns aimdo-kernels on, whether or not ComfyUI uses dynamic VRAM."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from aimdo_core.base.errors import logger, warn_once
from aimdo_core.base.patching import Patch

from . import _comfy


def _after_add_ons(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not find_spec("aimdo_kernels"):
        warn_once("its kernels are not in use, because aimdo[kernels] is not installed")
    else:
        import aimdo_kernels

        if aimdo_kernels.install():
            logger.info("aimdo's kernels are in use")
    return stock(*args, **kwargs)


PATCHES = (Patch(_comfy.ADD_ROUTES, _after_add_ons, "its kernels are not in use: update aimdo"),)
