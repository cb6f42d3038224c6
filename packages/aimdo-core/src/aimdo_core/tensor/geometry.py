"""Remembers what is slow to work out for a tensor's geometry, and is asked for in every pass."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from aimdo_core.weights.weight import Weight

# Enough for the views of a large model, or for the places in a ring that its layers come to.
REMEMBERED = 4096


class Slices(NamedTuple):
    number: int  # or 0, if it is no stack
    shape: torch.Size | None  # of each, if indexing gives them as they lie in memory


@dataclass(eq=False, slots=True)
class Geometry:
    """Quick to hash and to read. Offloaded tensors that share one differ only in their bytes."""

    layout: tuple[torch.Size, tuple[int, ...], int]  # its shape, strides and offset
    dtype: torch.dtype
    device: torch.device
    is_conj: bool
    is_neg: bool
    weight_bytes: int
    slices: Slices | None = None  # once somebody has asked


_shared = functools.lru_cache(REMEMBERED)(Geometry)


def geometry_like(template: torch.Tensor, weight: Weight, offset: int | None = None) -> Geometry:
    start = template.storage_offset() if offset is None else offset
    layout, device = (template.shape, template.stride(), start), weight.model.device.torch_device
    signs = (template.is_conj(), template.is_neg())
    return _shared(layout, template.dtype, device, *signs, weight.size)


def shared_geometry(tensor: Any) -> Geometry:
    geometry: Geometry | None = tensor._geometry
    if geometry is None:
        geometry = tensor._geometry = geometry_like(tensor, tensor._weight)
    return geometry


@functools.lru_cache(REMEMBERED)
def remembered_view(geometry: Geometry, *question: object) -> list[Any]:
    """A place for the answer."""
    return []


@functools.lru_cache(REMEMBERED)
def remembered_plain(geometry: Geometry, address: int, requires_grad: bool) -> list[Any]:
    """A place for a plain tensor there, which serves any weight that is leased at that address."""
    return []
