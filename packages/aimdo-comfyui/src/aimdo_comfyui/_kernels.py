"""Turns aimdo-kernels on, whether or not ComfyUI uses dynamic VRAM."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from aimdo_core.base.errors import logger, warn_once
from aimdo_core.base.patching import when_loaded

from . import _comfy


def _after_add_ons(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not find_spec("aimdo_kernels"):
        warn_once("its kernels are not in use, because aimdo[kernels] is not installed")
    else:
        import aimdo_kernels

        if aimdo_kernels.install():
            logger.info("aimdo's kernels are in use")
    return stock(*args, **kwargs)


def _hook(server: object) -> None:
    try:
        _comfy.wrap(_comfy.ADD_ROUTES, _after_add_ons)
    except AttributeError:
        warn_once("its kernels are not in use, because this ComfyUI's server is not one it knows")


def install() -> None:
    when_loaded(_comfy.SERVER, _hook)
