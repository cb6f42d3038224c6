"""`load`."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.discovery import backend
from aimdo_core.base.errors import ArgumentTypeError, warn_once
from aimdo_core.base.sizes import format_size
from aimdo_core.device.registry import open_device
from aimdo_core.device.settings import check_switch
from aimdo_core.integrations import gguf
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.inventory import tensors_of, weights_behind
from aimdo_core.modules.targets import components_of, members_of, modules_of

from .freed_ram import give_back_freed_ram
from .leftovers import untie
from .offload import offload
from .pending import LayerScanner, return_to_files
from .watching import new_context, watching

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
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


def gpu_asked_for(device_map: object) -> torch.device | None:
    """By a device map that means "on the GPU, as far as it fits". It may have no index."""
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map in _AUTOMATIC_MAPS:
        return torch.device("cuda")
    if type(device_map) is int:
        return torch.device("cuda", device_map)
    is_gpu = isinstance(device_map, (str, torch.device)) and str(device_map).startswith("cuda")
    return torch.device(str(device_map)) if is_gpu else None


def run_loader(
    context: LoadContext,
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    take: Callable[[Any], object],
) -> Any:
    """`take` offloads what it will of the result, and returns the models that are to wait."""
    scanner, waiting = LayerScanner(context), None
    try:
        result = _call(context, scanner, function, args, kwargs)
        waiting = take(result)
    except BaseException:
        context.unread.weights.clear()  # or the traceback's model would be read into RAM
        raise
    finally:
        untie(context, modules_of(waiting).values() if waiting else ())
    return result


def _call(
    context: LoadContext, scanner: LayerScanner, function: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    if gpu_asked_for(kwargs.get("device_map")):
        kwargs = {name: value for name, value in kwargs.items() if name != "device_map"}
    try:
        return watching(context, scanner, lambda: function(*args, **kwargs))
    except Exception as failure:
        gguf.explain_failure((*args, *kwargs.values()), failure)
        raise


def models_in(result: object) -> list[object]:
    """A loader may return other things beside them, such as a tokenizer."""
    return [member for _, member in members_of(result) if components_of(member)]


def offload_loaded(target: object, device: object, compress: bool, context: LoadContext) -> None:
    modules = modules_of(target).values()
    return_to_files(context.origins, (part for module in modules for part in module.modules()))
    context.origins.survey()
    try:
        offload(target, device, None, compress, context)
    finally:
        context.origins.forget_survey()
    give_back_freed_ram()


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


def load(loader: object, args: Any, kwargs: dict[str, Any], place: object, compress: bool) -> Any:
    function = _function_of(loader)
    check_switch("compress", compress)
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
        offload_loaded(models, device.ordinal, compress, context)
        _say_what_is_in_ram(models, context.origins.casts)

    return run_loader(context, function, args, kwargs, take)
