"""The operator by which compiled code gets a weight, from its handle.

It makes an ordinary copy, which any back end can use. torch's own needs none: see inductor.py.
"""

import itertools
from typing import Any

import torch

from aimdo_core.torch_compat.plain_tensors import elements_spanned

from .handles import weight_of
from .offloaded import OffloadedTensor, wrap

_serials = itertools.count()

_operators = torch.library.Library("aimdo", "DEF")  # type: ignore[no-untyped-call]
# `serial` keeps two fetches from being merged into one, which would then be held in between.
_operators.define(  # type: ignore[no-untyped-call]
    "fetch(Tensor handle, SymInt[] size, SymInt[] stride, int offset, ScalarType dtype, "
    "Device device, int serial) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)


def _fetch(
    handle: torch.Tensor, size: Any, stride: Any, offset: int, dtype: torch.dtype, *_: Any
) -> torch.Tensor:
    flat = torch.empty(elements_spanned(size, stride), dtype=dtype, device="meta")
    return wrap(weight_of(handle), flat, offset).clone().as_strided(size, stride)


def _fetch_fake(
    handle: torch.Tensor, size: Any, stride: Any, offset: int, dtype: Any, device: Any, serial: int
) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


_operators.impl("fetch", _fetch, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("aimdo::fetch", _fetch_fake, lib=_operators)


def fetched(tensor: OffloadedTensor) -> torch.Tensor:
    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
    plain: torch.Tensor = torch.ops.aimdo.fetch(
        tensor._handle, *geometry, tensor.dtype, tensor.device, next(_serials)
    )
    return plain
