"""Our wrappers round ComfyUI's functions. Each takes the stock one first."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import aimdo
from aimdo_comfyui import _comfy, _session
from aimdo_comfyui._comfy import ALL_THE_ROOM, MOST_TO_FREE, Patcher
from aimdo_comfyui._comfy_patches import Use
from aimdo_core.base import patching
from aimdo_core.base.errors import logger, warn_once

from . import dynamic, other_loaders, whole
from .dynamic import DynamicModel
from .layer_proxy import LayerProxy
from .managed_model import Declined, check_class, managed_models
from .whole import WholeModel

Stock = Callable[..., Any]


def _say_why(patcher: Patcher, reason: Declined) -> None:
    warn_once(f"{type(patcher.model).__name__} is left to ComfyUI's own loader, because {reason}")


def _load_dynamic(stock: Stock, theirs: Any, *args: Any, **kwargs: Any) -> Any:
    result, patcher = stock(theirs, *args, **kwargs), Patcher(theirs)
    try:
        dynamic.admit(patcher, _session.device(patcher.device.index))
    except Declined as reason:
        _say_why(patcher, reason)
    return result


def _resolve(stock: Stock, module: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = module._v[0]
    if isinstance(proxy, LayerProxy) and proxy.unused:
        return proxy.resolve_first_use(stock, Use(*args, **kwargs))
    return stock(module, *args, **kwargs)


def _load(stock: Stock, loaded: Any, *args: Any, **kwargs: Any) -> Any:
    """An add-on's patcher may never reach the functions above."""
    if (patcher := Patcher(loaded.model)).moves_weights:
        try:
            check_class(patcher)
        except Declined as reason:
            _say_why(patcher, reason)
    return stock(loaded, *args, **kwargs)


def _unload(
    stock: Stock, loaded: Any, memory_to_free: float | None = None, *args: Any, **kwargs: Any
) -> Any:
    """If it were unloaded for want of room, its next use would be a first one, with other bits."""
    managed = managed_models.get(loaded.model.model)
    if isinstance(managed, DynamicModel) and (memory_to_free or ALL_THE_ROOM) <= MOST_TO_FREE:
        managed.free(int(memory_to_free or 0))
        return False
    return stock(loaded, memory_to_free, *args, **kwargs)


def _load_whole(
    stock: Stock,
    theirs: Any,
    device_to: Any,
    extra_memory: float = 0,
    force_patch_weights: bool = False,
) -> Any:
    patcher = Patcher(theirs)
    load = functools.partial(stock, theirs, device_to, force_patch_weights=force_patch_weights)
    if isinstance(managed := managed_models.get(patcher.model), DynamicModel):
        managed.leave()  # an add-on has put another kind of patcher round its model
    if not patcher.would_start_afresh(force_patch_weights):
        result = load(ALL_THE_ROOM if patcher.model in managed_models else extra_memory)
    elif not whole.would_gain(patcher, extra_memory):
        result = load(extra_memory)
    else:
        try:
            device = _session.device(patcher.device.index)
            result = whole.load(patcher, device, lambda: load(ALL_THE_ROOM))
        except Declined as reason:
            _say_why(patcher, reason)
            result = load(extra_memory)
    if managed := managed_models.get(patcher.model):
        managed.proxies.get_ready()
    return result


def _unload_part(
    stock: Stock, theirs: Any, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(managed := managed_models.get(theirs.model), WholeModel):
        return managed.free(int(min(memory_to_free, managed.device.total_bytes)))
    return stock(theirs, device_to, memory_to_free, *args, **kwargs)


def _unpatch(stock: Stock, theirs: Any, device_to: Any = None, unpatch_weights: bool = True) -> Any:
    if unpatch_weights and isinstance(managed := managed_models.get(theirs.model), WholeModel):
        Patcher(theirs).undo_hooks()  # first, since that writes to the parameters
        managed.leave()
    return stock(theirs, device_to, unpatch_weights)


def _run_step(
    compress: bool | None, stock: Stock, model: Any, x: Any, *args: Any, **kwargs: Any
) -> Any:
    managed = managed_models.get(model)
    if not managed or threading.get_ident() in managed.proxies.model.calls:
        return stock(model, x, *args, **kwargs)
    with managed.proxies.calling(x.numel(), compress=compress):
        try:
            return stock(model, x, *args, **kwargs)
        finally:
            managed.end_uses()


def install(*, compress: bool | None) -> None:
    if part := _comfy.unfamiliar_part():
        warn_once(
            f"models run on the comfy_aimdo interface, and not on the faster engine, because this "
            f"ComfyUI's {part} is not one that aimdo knows: update aimdo, or else ComfyUI"
        )
        return
    wrappers: dict[str, Stock] = {
        _comfy.LOAD_DYNAMIC: _load_dynamic,
        _comfy.RESOLVE: _resolve,
        _comfy.LOAD: _load,
        _comfy.UNLOAD: _unload,
        _comfy.LOAD_WHOLE: _load_whole,
        _comfy.UNLOAD_PART: _unload_part,
        _comfy.UNPATCH: _unpatch,
        _comfy.RUN_STEP: functools.partial(_run_step, compress),
    }
    patching.install(patching.Patch(*each) for each in wrappers.items())
    patching.install(other_loaders.PATCHES)
    if _comfy.forbids_page_locking():
        aimdo.configure(pinned_limit=0)
    logger.info("aimdo runs ComfyUI's models on its engine%s", ", packed" if compress else "")
