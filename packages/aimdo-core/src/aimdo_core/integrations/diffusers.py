"""diffusers' group offloading, its pipelines' switches for offloading, and its loaders."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from aimdo_core.base.errors import UsageError, warn_once
from aimdo_core.base.patching import Patch, skip
from aimdo_core.modules.fast_paths import register
from aimdo_core.modules.quantised_layers import only_reading
from aimdo_core.modules.targets import components_of

from .device_maps import DEVICE_MAP, place_of
from .takeover import Takeover, drop_needless_forward, home_of, is_ours, is_outermost, refusal

GROUPS, PIPELINES = "diffusers.hooks.group_offloading", "diffusers.pipelines.pipeline_utils"
MODELS, SINGLE_MODELS = "diffusers.models.modeling_utils", "diffusers.loaders.single_file_model"
PIPELINE = f"{PIPELINES}:DiffusionPipeline"
_LOADERS = (
    f"{MODELS}:ModelMixin.from_pretrained",
    f"{PIPELINE}.from_pretrained",
    f"{SINGLE_MODELS}:FromOriginalModelMixin.from_single_file",
    "diffusers.loaders.single_file:FromSingleFileMixin.from_single_file",
)
REGISTRY = "_diffusers_hook"
_GROUP_HOOK = "group_offloading"
_HOOK_NAMES = (_GROUP_HOOK, "lazy_prefetch_group_offloading", "layer_execution_tracker")
_SWITCHES = [
    f"{PIPELINE}.enable_{kind}_offload" for kind in ("model_cpu", "sequential_cpu", "group")
]

register("diffusers.quantizers.gguf.utils:GGUFLinear.forward", only_reading())


# ---- When diffusers came first ----


def _read_back(group: Any) -> None:
    """Its tensors hold garbage meanwhile, so this needs no undoing."""
    path = group.safetensors_file_path
    try:
        saved = sys.modules["safetensors.torch"].load_file(path)
    except Exception as error:  # safetensors has a class of its own
        raise UsageError(
            f"cannot read what group offloading put in {path} ({error}): load the model again"
        ) from error
    for key, tensor in group.key_to_tensor.items():
        tensor.data = saved[key].clone()  # out of the file's mapping


def _unhook(part: nn.Module, registry: Any, name: str, takeover: Takeover) -> None:
    order, links = registry._hook_order, registry._fn_refs
    index = order.index(name)
    takeover.will_change(vars(part), registry.hooks, order, links, vars(links[index]))
    if index == len(order) - 1 and is_outermost(part, type(registry).__module__):
        registry.remove_hook(name, recurse=False)
        drop_needless_forward(part)
        return
    # Its own way would also cut out a later wrapper, or a later hook's `new_forward`.
    idle, link = sys.modules[GROUPS].ModelHook(), links.pop(index)
    link.pre_forward, link.post_forward = idle.pre_forward, idle.post_forward
    del registry.hooks[name], order[index]


def take_over(module: nn.Module, takeover: Takeover) -> bool:
    """Returns whether group offloading had it."""
    parts = set(module.modules())
    registries = {part: vars(part)[REGISTRY] for part in parts if REGISTRY in vars(part)}
    hooks = filter(None, (registry.get_hook(_GROUP_HOOK) for registry in registries.values()))
    groups = {hook.group for hook in hooks}
    if any(not parts.issuperset(group.modules) for group in groups):
        raise UsageError(
            f"diffusers' group offloading moves this {type(module).__name__} together with other "
            "modules: pass the whole model to aimdo.offload()"
        )
    on_disk = [group for group in groups if getattr(group, "_is_offloaded_to_disk", False)]
    takeover.check_ram((t for group in on_disk for t in group.tensor_to_key), "group offloading")
    for stream in {group.stream for group in groups} - {None}:
        stream.synchronize()  # it may be prefetching
    for group in on_disk:
        _read_back(group)
    for part, registry in registries.items():
        for name in [name for name in reversed(registry.hooks) if name in _HOOK_NAMES]:
            _unhook(part, registry, name, takeover)
    return bool(groups)


def _is_pipeline(target: object) -> bool:
    return PIPELINES in sys.modules and isinstance(target, sys.modules[PIPELINES].DiffusionPipeline)


def take_over_pipeline(target: object, takeover: Takeover) -> None:
    """By its hooks it would turn its offloading on again after each call."""
    if _is_pipeline(target):
        takeover.will_change(vars(target))
        vars(target).pop("_all_hooks", None)
        if vars(target).get(DEVICE_MAP):
            leave_map(target, takeover.device)


def leave_map(target: object, device: torch.device) -> None:
    if _is_pipeline(target):
        vars(target)[DEVICE_MAP] = dict.fromkeys(components_of(target), place_of(device))


# ---- When aimdo came first ----


def _check_for_others(check: Callable[..., Any], module: nn.Module) -> Any:
    if home_of(module):
        raise refusal("diffusers' group offloading", module)
    return check(module)


def _is_device_mapped(check: Callable[..., Any], pipeline: Any) -> Any:
    """If so, it refuses `.to()`."""
    places = vars(pipeline).get(DEVICE_MAP)
    is_our_map = isinstance(places, dict) and any(map(is_ours, pipeline.components.values()))
    return not is_our_map and check(pipeline)


_CHECK = "_raise_error_if_accelerate_model_or_sequential_hook_present"
PATCHES = (
    Patch(f"{GROUPS}:{_CHECK}", _check_for_others),
    Patch(f"{PIPELINE}._is_pipeline_device_mapped", _is_device_mapped),
)


def _switch_on(
    offload: Callable[[object], None], switch: Any, pipeline: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Not an error, because a pipeline makes this call itself, as after loading an adapter."""
    if not any(map(home_of, pipeline.components.values())):
        return switch(pipeline, *args, **kwargs)
    offload(pipeline)
    warn_once(
        f"{switch.__name__}() is not needed: aimdo stays in charge, and offloads the whole "
        "pipeline. To use diffusers' offloading instead, call aimdo.restore() first"
    )
    return None


def switch_patches(offload: Callable[[object], None]) -> list[Patch]:
    switch_on = functools.partial(_switch_on, offload)
    return [Patch(target, switch_on) for target in _SWITCHES]


def for_own_switches(target: object, patches: list[Patch]) -> list[Patch]:
    """Some pipelines override them."""
    kinds = type(target).__mro__ if _is_pipeline(target) else ()
    return [replace(patch, owner=kind) for kind in reversed(kinds) for patch in patches]


# ---- Loading ----

# It would first allocate room on the device for the whole model.
LOADER_PATCHES = [
    Patch(f"{module}:_caching_allocator_warmup", skip) for module in (MODELS, SINGLE_MODELS)
]


def redirecting(load: Callable[..., Any], offload: Callable[[object, object], Any]) -> list[Patch]:
    """Each way to turn offloading on then calls `offload` with the target and the device."""

    def switch_on(switch: Any, target: Any, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(switch).bind(target, *args, **kwargs).arguments
        places = (given.get(name) for name in ("gpu_id", "device", "onload_device"))
        offload(target, next((place for place in places if place is not None), None))

    groups = [f"{MODELS}:ModelMixin.enable_group_offload", f"{GROUPS}:apply_group_offloading"]
    loaders = [Patch(target, load) for target in _LOADERS]
    return loaders + [Patch(target, switch_on, exclusive=True) for target in _SWITCHES + groups]
