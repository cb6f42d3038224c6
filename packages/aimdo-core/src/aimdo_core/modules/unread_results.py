"""CPU tensors that a loader gets in place of those that it would compute from a file.

Each is a pending weight, which stays unread unless an operator needs its values.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.base.patching import Patch
from aimdo_core.engine.model import Model
from aimdo_core.sources.casts import cast_of
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.origins import Origins
from aimdo_core.sources.parts import joined, part_of
from aimdo_core.sources.source import Source
from aimdo_core.tensor.host_view import HostView, is_pending, unread_view_of
from aimdo_core.tensor.offloaded import is_dense
from aimdo_core.torch_compat.internals import inference_mode
from aimdo_core.torch_compat.plain_tensors import span_of
from aimdo_core.weights.weight import Weight

from .spans import MIN_WEIGHT_BYTES


def is_unread_result(tensor: object) -> bool:
    return is_pending(tensor) and isinstance(tensor._weight.source, Derived)


class UnreadResults:
    def __init__(self, origins: Origins, model: Model) -> None:
        self._origins, self._model, self.device = origins, model, model.device
        self.weights = weakref.WeakSet[Weight]()  # all whose memory the loader has been spared

    def tensor_of(self, source: Source, shape: Sequence[int], dtype: torch.dtype) -> HostView:
        with inference_mode(False):
            like = torch.empty(shape, dtype=dtype, device="meta")
        weight = Weight(self._model, "a weight", source, views=[like])
        weight.is_pending = True
        self._origins.note_source(weight, source)
        self.weights.add(weight)
        return unread_view_of(weight, like)

    def source_of(self, tensor: Tensor) -> Source | None:
        """If a file has its very bytes just now, or what they are derived from."""
        if not (tensor.is_cpu and tensor.is_contiguous()):
            return None
        if tensor.requires_grad and torch.is_grad_enabled():
            return None
        if is_pending(tensor):
            source = tensor._weight.source
            return None if source.takes_ram else part_of(source, *span_of(tensor))
        return self._origins.extent_now(tensor) if is_dense(tensor) else None

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> HostView | None:
        if tensor.numel() * dtype.itemsize < MIN_WEIGHT_BYTES:
            return None
        source = self.source_of(tensor)
        if source and dtype != tensor.dtype:
            source = cast_of(source, tensor.dtype, dtype, self.device)
        return self.tensor_of(source, tensor.shape, dtype) if source else None

    def joined(self, tensors: Sequence[Tensor], like: Tensor, dim: int) -> HostView | None:
        """As `like`, which is their stack or concatenation along that axis."""
        sources = [self.source_of(each) if each.dtype == like.dtype else None for each in tensors]
        found = [each for each in sources if each]
        whole = joined(found, math.prod(like.shape[:dim])) if len(found) == len(sources) else None
        return self.tensor_of(whole, like.shape, like.dtype) if whole else None


def _read(tensor: Any) -> Any:
    return tensor._exported() if is_pending(tensor) else tensor


def _make_subclass(
    stock: Callable[..., Any], kind: type, data: Any, *args: Any, **more: Any
) -> Any:
    return stock(kind, _read(data), *args, **more)


def _make_parameter(
    stock: Callable[..., Any], kind: type, data: Any = None, *args: Any, **more: Any
) -> Any:
    return stock(kind, data if kind is nn.Parameter else _read(data), *args, **more)


def _as_subclass(stock: Callable[..., Any], data: Any, *args: Any, **more: Any) -> Any:
    return stock(_read(data), *args, **more)


# A tensor can have only one class, so one that is to get another is read first.
LOADER_PATCHES = [
    Patch("torch:Tensor._make_subclass", _make_subclass),
    Patch("torch:Tensor.as_subclass", _as_subclass),
    Patch("torch.nn:Parameter.__new__", _make_parameter),
]
