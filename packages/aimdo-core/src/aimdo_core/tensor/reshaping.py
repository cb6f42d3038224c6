"""Operators that change a tensor's shape or storage in place, such as `t_` and `resize_`."""

from typing import Any

import torch

from aimdo_core.torch_compat.arguments import map_tensors
from aimdo_core.torch_compat.plain_tensors import geometry_of, tensor_like

from .offloaded import OffloadedTensor, WeightView, replacement_for, wrap


def geometry_after(func: Any, tensor: WeightView, args: Any, kwargs: dict[str, Any]) -> Any:
    """None unless the weight's own bytes still serve."""
    if func.overloadpacket is torch.ops.aten.set_:
        return None
    geometry, size = geometry_of(tensor, tensor._weight.size), tensor._weight.size
    func(
        geometry, *map_tensors(lambda other: torch.empty_like(other, device="meta"), args), **kwargs
    )
    return geometry if geometry.untyped_storage().nbytes() <= size else None


def take_memory(tensor: OffloadedTensor, plain: torch.Tensor) -> None:
    weight = tensor._weight
    tensor._point_at(replacement_for(weight, plain) if plain.numel() else wrap(weight, plain, 0))


def reshape(func: Any, given: Any, kwargs: dict[str, Any]) -> Any:
    tensor, *args = given
    weight = tensor._weight
    if (geometry := geometry_after(func, tensor, args, kwargs)) is not None:
        tensor._point_at(wrap(weight, geometry))
    elif func is torch.ops.aten.set_.source_Tensor and isinstance(args[0], OffloadedTensor):
        tensor._point_at(wrap(args[0]._weight, args[0]))
    else:
        storage = weight.temporary_copy() if weight.kept is None else weight.kept
        plain = tensor_like(wrap(weight, tensor), storage)
        take_memory(tensor, func(plain, *args, **kwargs))
    return tensor
