"""For `aimdo run`: each of a program's ways to put a model on the GPU offloads it instead."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.discovery import backend
from aimdo_core.base.errors import BackendError, UsageError
from aimdo_core.base.patching import Patch, install
from aimdo_core.base.sizes import MIB
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_device
from aimdo_core.integrations import (
    accelerate,
    big_modeling,
    diffusers,
    inputs,
    modular_diffusers,
    savers,
    transformers,
)
from aimdo_core.integrations.device_maps import gpu_asked_for, gpu_of_rank, is_split
from aimdo_core.integrations.takeover import home_of
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.inventory import kept_on_device
from aimdo_core.modules.targets import is_modular, modules_of
from aimdo_core.torch_compat.internals import own_modules, parse_to

from . import announcing
from .load import leave_maps
from .offload import Defaults, offload_loaded
from .pending import is_on_gpu
from .running import models_in, run_loader
from .watching import is_loading, new_context

# A layer on its own, or what has been added to an offloaded model, is just moved if it is smaller.
SMALL_BYTES = 16 * MIB


@functools.cache
def _context_on(device: Device) -> LoadContext:
    return new_context(device)


def _open(place: object) -> Device:
    gpu = gpu_asked_for(place)
    return open_device(backend(), gpu.index if gpu else place)


class _Redirection:
    def offload(self, target: object, place: object) -> torch.device:
        device = _open(place)
        offload_loaded(target, device.ordinal, None, _context_on(device))
        return device.torch_device

    def move(self, to: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        place, dtype, _, memory_format = parse_to(*args, **kwargs)
        if place is None or place.type != "cuda":
            return to(module, *args, **kwargs)
        changes = {"dtype": dtype, "memory_format": memory_format}
        if changes := {name: value for name, value in changes.items() if value is not None}:
            to(module, **changes)
        size = sum(kept_on_device(module).values())
        is_part = home_of(module) or not own_modules(module)
        if not size or (size < SMALL_BYTES and is_part) or is_loading():
            return to(module, _open(place).torch_device)
        self.offload(module, place)
        return module

    def move_to_gpu(self, cuda: Any, module: nn.Module, device: Any = None) -> Any:
        place = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return nn.Module.to(module, place)

    def move_pipeline(self, to: Any, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = announcing.together(lambda: to(pipeline, *args, **kwargs))
        gpus = filter(None, map(gpu_asked_for, (*args, kwargs.get("device"))))
        if is_modular(pipeline) and not is_loading() and (gpu := next(gpus, None)):
            self.offload(pipeline, gpu)  # for the components that it has yet to load
        return result

    def load(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Without a device map, the weights wait in their files for the model to be moved."""
        if is_loading():
            return function(*args, **kwargs)
        place = gpu_asked_for(device_map := kwargs.get("device_map"))
        try:
            context = _context_on(_open(place or gpu_of_rank()))
        except (BackendError, UsageError):
            if place:
                raise
            context = None  # a helper that is forked, or is shown no GPU, loads for the CPU
        if not context:
            return function(*args, **kwargs)

        def take(result: object) -> object:
            models = models_in(result)
            parts = list(modules_of(models).values()) if models else []
            if models and place:
                leave_maps(models, self.offload(models, place))
                for part in parts if is_split(device_map) else ():
                    inputs.bring_inputs_and_return_outputs(part, accelerate.unsent_keys(part))
            elif quantised := [part for part in parts if any(map(is_on_gpu, part.parameters()))]:
                self.offload(quantised, None)  # a quantiser puts them on the GPU unasked
            return models

        return run_loader(context, function, args, kwargs, take)

    def fill(self, loader: Callable[[], nn.Module], place: object) -> None:
        run_loader(_context_on(_open(place)), loader, (), {}, models_in)


def patches() -> list[Patch]:
    ours = _Redirection()
    pipelines = (diffusers.PIPELINE, modular_diffusers.PIPELINE)
    return [
        Patch("torch.nn:Module.to", ours.move),
        Patch("torch.nn:Module.cuda", ours.move_to_gpu),
        *(Patch(f"{pipeline}.to", ours.move_pipeline) for pipeline in pipelines),
        *transformers.redirecting(ours.load),
        *diffusers.redirecting(ours.load, ours.offload),
        modular_diffusers.redirecting(ours.offload),
        *big_modeling.Redirection(ours.offload, ours.fill, is_loading).patches(),
    ]


def redirect(compress: bool | None) -> None:
    Defaults.compress = compress
    install(patches())
    install(savers.PATCHES)  # for a model that is saved before it is moved
