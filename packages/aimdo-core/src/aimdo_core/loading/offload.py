"""`offload` and `restore`, for a target that other libraries have a hand in."""

import torch

from aimdo_core.backend.discovery import backend
from aimdo_core.backend.plugin import Plugin, library_of, runtime_of
from aimdo_core.base.errors import BackendError, CheckpointError, UsageError, warn_once
from aimdo_core.compiler import cuda_graphs, inductor
from aimdo_core.integrations import (
    accelerate,
    bitsandbytes,
    compressed_tensors,
    diffusers,
    distributed,
    fsdp,
    layerwise_casting,
    transformers,
    triton,
    writers,
)
from aimdo_core.integrations.takeover import Takeover, home_of
from aimdo_core.memory.file import any_file_is_open
from aimdo_core.modules import offloading, restoring, torch_layers
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.targets import members_of, modules_of
from aimdo_core.torch_compat.internals import inference_mode

torch_layers.short_cuts_round.append(layerwise_casting.short_cut_round)


def offload(
    plugin: Plugin,
    target: object,
    requested_device: object,
    checkpoint: object,
    compress: object,
    context: LoadContext | None = None,
) -> None:
    modules, members = modules_of(target).values(), dict(members_of(target)).values()
    for module in modules:
        fsdp.check(module)
    home = next(filter(None, map(home_of, modules)), None)
    device = runtime_of(plugin).resolve(home if requested_device is None else requested_device)[1]
    takeover = Takeover(library_of(plugin), device, has_checkpoint=checkpoint is not None)
    try:
        with inference_mode(False):
            for member in members:
                diffusers.take_over_pipeline(member, takeover)
            for module in modules:
                compressed_tensors.take_over(module, takeover)
            from_groups = [diffusers.take_over(module, takeover) for module in modules]
            from_hooks = [accelerate.take_over(module, takeover) for module in modules]
        offloading.offload(plugin, target, requested_device, checkpoint, compress, context)
    except (UsageError, CheckpointError, BackendError):  # which come before any weight has moved
        takeover.undo()
        raise
    if any(from_groups):
        warn_once("taking over from diffusers' group offloading, whose hooks are removed")
    if any(from_hooks):
        warn_once("taking over from accelerate's offloading, whose hooks are removed")
    accelerate.stand_guard()
    bitsandbytes.stand_guard()
    compressed_tensors.stand_guard()
    cuda_graphs.stand_guard()
    distributed.stand_guard()
    fsdp.stand_guard()
    inductor.stand_guard()
    triton.stand_guard()
    if any_file_is_open():
        writers.stand_guard()
    for member in members:
        diffusers.stand_guard(member, _offload_again)
        transformers.send_inputs_to(member, device)


def _offload_again(pipeline: object) -> None:
    offload(backend(), pipeline, None, None, False)


def restore(target: object) -> None:
    restoring.restore(target)
    for _, member in members_of(target):
        transformers.send_inputs_to(member, torch.device("cpu"))
