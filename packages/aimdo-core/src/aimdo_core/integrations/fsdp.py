"""FSDP, which gathers and frees weights itself. They are FSDP's or aimdo's, and never both."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from aimdo_core.base.errors import UsageError, warn_once
from aimdo_core.base.patching import Patch
from aimdo_core.modules.inventory import weights_behind
from aimdo_core.modules.records import root_of
from aimdo_core.modules.restoring import restore
from aimdo_core.torch_compat.internals import FSDP_PARAMETER_MODULE

from .takeover import home_of

FSDP = "torch.distributed.fsdp"
REMEDY = "use DistributedDataParallel, or FSDP's own CPU offloading"
NOT_OFFLOADED = f"weights that FSDP shards are not offloaded: {REMEDY}"


def check(module: nn.Module) -> None:
    if not (fsdp := sys.modules.get(FSDP)):
        return
    if any(isinstance(part, fsdp.FullyShardedDataParallel) for part in module.modules()):
        raise UsageError(f"cannot offload weights that FSDP has flattened: {REMEDY}")
    if any(isinstance(part, fsdp.FSDPModule) for part in module.modules()):
        warn_once(NOT_OFFLOADED)


def _wrap(init: Callable[..., None], fsdp: Any, module: nn.Module, *args: Any, **more: Any) -> None:
    if home := home_of(module):
        warn_once(NOT_OFFLOADED)
        restore(module)
        more["device_id"] = home if more.get("device_id") is None else more["device_id"]
    init(fsdp, module, *args, **more)


def _shard(init: Callable[..., None], shard: Any, param: Any, *args: Any, **more: Any) -> None:
    for weight in weights_behind([param]):
        warn_once(NOT_OFFLOADED)
        module = weight.model.module() if weight.model.module else None
        if module is not None and (root := root_of(module)):
            # Or we would take in the gathered weights, whose memory FSDP frees.
            root.fingerprint = None
    init(shard, param, *args, **more)


PATCHES = (
    Patch(f"{FSDP}:FullyShardedDataParallel.__init__", _wrap),
    Patch(f"{FSDP_PARAMETER_MODULE}:FSDPParam.__init__", _shard),
)
