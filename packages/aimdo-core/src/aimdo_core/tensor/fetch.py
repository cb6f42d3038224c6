"""What torch.compile sees of an offloaded tensor: a handle, and an operator that fetches by it.

The handle is an input of the graph, so one compilation serves every block and every residency.
The fetch makes an ordinary copy, so the rest of the graph, and its kernels, are the plain model's.
"""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch

from aimdo_core.base.errors import UsageError
from aimdo_core.torch_compat.plain_tensors import elements_spanned

if TYPE_CHECKING:
    from aimdo_core.engine.weight import Weight

    from .offloaded import OffloadedTensor

_weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
_serials = itertools.count()

_operators = torch.library.Library("aimdo", "DEF")  # type: ignore[no-untyped-call]
# `serial` keeps two fetches from being merged into one, which would then be held in between.
_operators.define(  # type: ignore[no-untyped-call]
    "fetch(Tensor handle, SymInt[] size, SymInt[] stride, int offset, ScalarType dtype, "
    "Device device, int serial) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)


def handle_of(weight: Weight) -> torch.Tensor:
    if weight.handle is None:
        with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
            weight.handle = torch.tensor([id(weight)], device="cpu")
        _weights[id(weight)] = weight
    return weight.handle


def weight_of(handle: torch.Tensor) -> Weight:
    weight = _weights.get(int(handle))
    if weight is None:
        raise UsageError("this graph reads an offloaded weight that is gone: run the model again")
    return weight


def is_real(handle: torch.Tensor) -> bool:
    return (
        type(handle) is torch.Tensor and handle.is_cpu and not torch._is_functional_tensor(handle)
    )


def _fetch(
    handle: torch.Tensor, size: Any, stride: Any, offset: int, dtype: torch.dtype, *_: Any
) -> torch.Tensor:
    from .offloaded import wrap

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
