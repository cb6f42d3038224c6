"""Moves to the device. They offload a model again that had been moved to the CPU, as frameworks do
between stages, and whatever they bring to a model that is offloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from aimdo_core.base.patching import Patch
from aimdo_core.torch_compat.internals import APPLY, apply_of, destination_of

from . import additions, restoring
from .inventory import weights_of

# Takes a module, its device, and whether to pack it.
Offload = Callable[[nn.Module, torch.device, bool | None], None]


def _apply(
    offload: Offload, stock: Any, module: nn.Module, fn: Any, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_dynamo_compiling() or (place := destination_of(fn)) is None:
        return stock(module, fn, *args, **kwargs)
    left = restoring.left_by(module)
    if left and place.type == left.device_type and not weights_of([module]):
        offload(module, place, left.compress)
        restoring.forget(module)
        return apply_of(module)(fn, *args, **kwargs)
    return additions.move(module, place, partial(stock, module, fn, *args, **kwargs))


def patches(offload: Offload) -> list[Patch]:
    return [Patch(f"torch.nn:Module.{APPLY}", partial(_apply, offload))]
