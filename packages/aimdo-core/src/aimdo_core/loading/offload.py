"""`offload` and `restore`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.discovery import backend
from aimdo_core.base import patching
from aimdo_core.base.errors import ArgumentTypeError, CheckpointError, UsageError, warn_once
from aimdo_core.checkpoint.opening import path_of
from aimdo_core.compiler import cuda_graphs, inductor
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_device
from aimdo_core.engine.packing_policy import choose_packing
from aimdo_core.integrations import (
    accelerate,
    bitsandbytes,
    compressed_tensors,
    diffusers,
    distributed,
    free_memory,
    fsdp,
    modular_diffusers,
    optimisers,
    peft,
    savers,
    transformers,
    triton,
    writers,
)
from aimdo_core.integrations import layerwise_casting as layerwise_casting  # for its fast path
from aimdo_core.integrations.device_maps import DEVICE_MAP
from aimdo_core.integrations.takeover import Takeover, is_ours
from aimdo_core.memory.file import any_file_is_open
from aimdo_core.modules import computed_weights, moves, restoring, unread
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.inventory import weights_of
from aimdo_core.modules.offloading import convert
from aimdo_core.modules.targets import members_of, modules_of
from aimdo_core.torch_compat.internals import inference_mode

from . import announcing
from .freed_ram import give_back_freed_ram
from .pending import return_to_files
from .running import models_in, run_loader
from .watching import new_context

_SWITCHES = diffusers.switch_patches(lambda pipeline: offload(pipeline))
PATCHES = (
    *(*accelerate.PATCHES, *bitsandbytes.PATCHES, *compressed_tensors.PATCHES, *diffusers.PATCHES),
    *(*distributed.PATCHES, *fsdp.PATCHES, *transformers.PATCHES, *triton.PATCHES, *_SWITCHES),
    *(*cuda_graphs.PATCHES, *inductor.PATCHES, *free_memory.PATCHES, *savers.PATCHES),
    *(*computed_weights.PATCHES, *unread.PATCHES, *optimisers.PATCHES, *peft.PATCHES),
    *moves.patches(lambda module, device, compress: offload(module, device, None, compress)),
    *modular_diffusers.PATCHES,
    modular_diffusers.switch_patch(lambda modules, device: offload(modules, device)),
)


def _device_for(modules: Collection[nn.Module], requested: object) -> Device:
    homes = {weight.model.device for weight in weights_of(modules) if weight.offloaded}
    if requested is None and homes:
        requested = next(iter(homes)).ordinal
    device = open_device(backend(), requested)
    if homes - {device}:
        raise UsageError("it is offloaded to another device: call aimdo.restore() on it first")
    return device


class Defaults:
    """`aimdo run` sets them for the whole process."""

    compress: bool | None = None


def check_compress(value: object) -> bool | None:
    if value is None or isinstance(value, bool):
        return value
    raise ArgumentTypeError(f"compress={value!r} is not True, False or None: pass one of those")


def offload(
    target: object,
    requested_device: object = None,
    checkpoint: object = None,
    compress: object = None,
    context: LoadContext | None = None,
) -> None:
    choice = check_compress(compress)
    named, members = modules_of(target), dict(members_of(target)).values()
    modules = named.values()
    if checkpoint is not None and isinstance(target, (list, tuple)):
        raise UsageError("a checkpoint fills one model or pipeline: offload each with its own")
    if checkpoint is not None and not named:
        raise UsageError(
            "this pipeline has no models to fill: use load_components(), not checkpoint="
        )
    path = None if checkpoint is None else path_of(checkpoint)
    for module in modules:
        fsdp.check(module)
    device = _device_for(modules, requested_device)
    takeover = Takeover(device.library, device.torch_device, has_checkpoint=bool(path))
    try:
        with inference_mode(False):
            for member in members:
                diffusers.take_over_pipeline(member, takeover)
            for module in modules:
                compressed_tensors.take_over(module, takeover)
            from_groups = [diffusers.take_over(module, takeover) for module in modules]
            from_hooks = [accelerate.take_over(module, takeover) for module in modules]
            convert(named, path, device, context)
            for model in dict.fromkeys(weight.model for weight in weights_of(modules)):
                is_chosen = choice is not None or model.packing.compress is not None
                choose_packing(model, choice if is_chosen else Defaults.compress)
    except (UsageError, CheckpointError):  # which come before any weight has moved
        takeover.undo()
        raise
    if any(from_groups):
        warn_once("taking over from diffusers' group offloading, whose hooks are removed")
    if any(from_hooks):
        warn_once("taking over from accelerate's offloading, whose hooks are removed")
    patching.install(PATCHES)
    optimisers.watch_steps()
    if any_file_is_open():
        writers.watch()
    for member in members:
        patching.install(diffusers.for_own_switches(member, _SWITCHES))
        transformers.send_inputs_to(member, device.torch_device)
        modular_diffusers.follow(member, _Destination(device, choice))
    announcing.announce(modules)


def offload_loaded(
    target: object, device: object, compress: bool | None, context: LoadContext
) -> None:
    modules = modules_of(target).values()
    return_to_files(context.origins, (part for module in modules for part in module.modules()))
    context.origins.survey()
    try:
        offload(target, device, None, compress, context)
    finally:
        context.origins.forget_survey()
    give_back_freed_ram()


@dataclass
class _Destination:
    """For the components that a pipeline gains later."""

    device: Device
    compress: bool | None
    _context: LoadContext | None = None  # of those that are loaded, and not yet offloaded

    @property
    def torch_device(self) -> torch.device:
        return self.device.torch_device

    def load(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._context = self._context or new_context(self.device)
        return run_loader(self._context, function, args, kwargs, models_in)

    def offload(self, modules: list[nn.Module]) -> None:
        context, self._context = self._context, None
        if context:
            offload_loaded(modules, self.device.ordinal, self.compress, context)
        else:
            offload(modules, self.device.ordinal, None, self.compress)


def restore(target: object) -> None:
    members = [member for _, member in members_of(target)]
    ours = [module for module in modules_of(target).values() if is_ours(module)]
    restoring.restore(target)
    for member in members:
        transformers.send_inputs_to(member, torch.device("cpu"))
        modular_diffusers.stop_following(member)
    for each in (*members, *(part for module in ours for part in module.modules())) if ours else ():
        vars(each).pop(DEVICE_MAP, None)
