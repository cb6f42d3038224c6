"""For `aimdo run`: each of a program's ways to put a model on the GPU offloads it instead."""

import functools
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.discovery import backend
from aimdo_core.base.patching import Patch, install
from aimdo_core.base.sizes import MIB
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_device
from aimdo_core.integrations import diffusers, savers, transformers
from aimdo_core.integrations.takeover import home_of
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.inventory import kept_on_device
from aimdo_core.modules.targets import modules_of
from aimdo_core.torch_compat.internals import own_modules, parse_to

from .load import gpu_asked_for, models_in, offload_loaded, run_loader
from .pending import is_on_gpu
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
    def __init__(self, compress: bool) -> None:
        self._compress = compress

    def offload(self, target: object, place: object) -> None:
        device = _open(place)
        offload_loaded(target, device.ordinal, self._compress, _context_on(device))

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

    def load(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Without a device map, the weights wait in their files for the model to be moved."""
        if is_loading():
            return function(*args, **kwargs)
        place = gpu_asked_for(kwargs.get("device_map"))

        def take(result: object) -> object:
            chosen = models = models_in(result)
            if models and not place:  # a quantiser puts them on the GPU unasked
                parts = modules_of(models).values()
                chosen = [part for part in parts if any(map(is_on_gpu, part.parameters()))]
            if chosen:
                self.offload(chosen, place)
            return models

        return run_loader(_context_on(_open(place)), function, args, kwargs, take)


def redirect(compress: bool) -> None:
    redirection = _Redirection(compress)
    moves = {"to": redirection.move, "cuda": redirection.move_to_gpu}
    install(Patch(f"torch.nn:Module.{name}", move) for name, move in moves.items())
    install(savers.PATCHES)  # for a model that is saved before it is moved
    install(transformers.redirecting(redirection.load))
    install(diffusers.redirecting(redirection.load, redirection.offload))
