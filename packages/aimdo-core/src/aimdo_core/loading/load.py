"""`load`."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.discovery import backend
from aimdo_core.base.errors import ArgumentTypeError, warn_once
from aimdo_core.base.sizes import format_size
from aimdo_core.device.registry import open_device
from aimdo_core.integrations import device_maps, diffusers
from aimdo_core.integrations.device_maps import DEVICE_MAP, gpu_asked_for
from aimdo_core.modules.inventory import tensors_of, weights_behind
from aimdo_core.modules.targets import components_of, modules_of

from .offload import check_compress, offload_loaded
from .running import models_in, run_loader
from .watching import new_context

_EXAMPLE = "as in aimdo.load(AutoModelForCausalLM, path)"


def _function_of(loader: Any) -> Callable[..., Any]:
    if isinstance(loader, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(
            f"the loader cannot be a name or a path, such as {os.fsdecode(loader)!r}: pass the "
            f"model's class before it, {_EXAMPLE}"
        )
    if isinstance(loader, nn.Module) or (not isinstance(loader, type) and components_of(loader)):
        raise ArgumentTypeError(
            f"this {type(loader).__name__} is loaded already: pass it to aimdo.offload, or pass "
            f"its class here, {_EXAMPLE}"
        )
    function = getattr(loader, "from_pretrained", loader)
    if not callable(function):
        raise ArgumentTypeError(
            f"the loader cannot be a {type(loader).__name__}: pass a class with from_pretrained, "
            f"or a function that returns a model, {_EXAMPLE}"
        )
    return function  # type: ignore[no-any-return]


def _say_what_is_in_ram(models: list[object], casts: dict[torch.dtype, torch.dtype]) -> None:
    tensors = tensors_of(modules_of(models).values())
    if not (in_ram := [each for each in weights_behind(tensors) if each.is_in_ram]):
        return
    largest = max(in_ram, key=lambda each: each.size)
    # None if it is attached to a tensor, as a quantiser's scales are.
    dtype = next((each.dtype for each in tensors if largest in weights_behind([each])), None)
    reason = (
        f"the loader cast them from {casts[dtype]} to {dtype} in a way that the device cannot "
        "repeat. To leave them in their files, ask for the dtype that those have, or save the "
        "model in this one and load that"
        if dtype and dtype in casts
        else "the loader computed or changed them, as by quantising, or read them in a way that "
        "aimdo cannot follow. To leave them in files, save them as they are now, and read those "
        "with safetensors or torch.load"
    )
    size = format_size(sum(each.size for each in in_ram))
    warn_once(f"{size} of weights are in RAM, such as {largest.name!r}: {reason}")


def leave_maps(models: Iterable[object], device: torch.device) -> None:
    """As a loader does that is given a device map."""
    for model in models:
        device_maps.leave_map(components_of(model).values(), device)
        diffusers.leave_map(model, device)


def load(
    loader: object, args: Any, kwargs: dict[str, Any], place: object, compress: bool | None
) -> Any:
    function = _function_of(loader)
    check_compress(compress)
    if place is None and (gpu := gpu_asked_for(kwargs.get("device_map"))):
        place = gpu.index
    device = open_device(backend(), place)
    context = new_context(device)

    def take(result: object) -> None:
        if not (models := models_in(result)):
            raise ArgumentTypeError(
                f"the loader returned a {type(result).__name__}: it must return a torch.nn.Module "
                "or a pipeline"
            )
        mapped = [each for each in modules_of(models).values() if DEVICE_MAP in vars(each)]
        offload_loaded(models, device.ordinal, compress, context)
        leave_maps(mapped if kwargs.get("device_map") is None else models, device.torch_device)
        _say_what_is_in_ram(models, context.origins.casts)

    return run_loader(context, function, args, kwargs, take)
