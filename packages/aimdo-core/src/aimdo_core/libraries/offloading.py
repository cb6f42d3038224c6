"""`offload`, for a target that another offloader has had, or may be given to later."""

import torch

from aimdo_core.backend.plugin import Plugin, library_of, runtime_of
from aimdo_core.base.errors import BackendError, CheckpointError, UsageError, warn_once
from aimdo_core.modules import offloading
from aimdo_core.modules.inventory import modules_of

from . import accelerate, diffusers
from .takeover import Takeover, home_of


def offload(
    plugin: Plugin, target: object, requested_device: object, checkpoint: object, compress: object
) -> None:
    modules = modules_of(target).values()
    home = next(filter(None, map(home_of, modules)), None)
    device = runtime_of(plugin).resolve(home if requested_device is None else requested_device)[1]
    takeover = Takeover(library_of(plugin), device, has_checkpoint=checkpoint is not None)
    try:
        with torch.inference_mode(False):
            diffusers.take_over_pipeline(target, takeover)
            from_groups = [diffusers.take_over(module, takeover) for module in modules]
            from_hooks = [accelerate.take_over(module, takeover) for module in modules]
        offloading.offload(plugin, target, requested_device, checkpoint, compress)
    except (UsageError, CheckpointError, BackendError):  # which come before any weight has moved
        takeover.undo()
        raise
    if any(from_groups):
        warn_once("taking over from diffusers' group offloading, whose hooks are removed")
    if any(from_hooks):
        warn_once("taking over from accelerate's offloading, whose hooks are removed")
    accelerate.stand_guard()
    diffusers.stand_guard(target, lambda pipeline: offload(plugin, pipeline, None, None, False))
