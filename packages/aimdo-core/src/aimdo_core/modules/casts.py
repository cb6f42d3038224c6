"""Casts of a module. One that lasts leaves a weight in its file, to be cast on the device.

Others last for one call of a layer, as those of diffusers' layerwise casting do.
`layer.to(wider)` reads the weights on the device. If `layer.to(as_before)` follows with nothing
written in between, that gives back the very same bytes, so the host copy never changes.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.sources.casts import cast_of, loses_nothing
from aimdo_core.tensor.offloaded import OffloadedTensor, Untraceable, replacement_for, wrap
from aimdo_core.torch_compat.internals import inference_mode, own_modules, own_parameters, parse_to
from aimdo_core.weights.weight import State, Weight

Convert = Callable[[torch.Tensor], Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.passing: list[weakref.ref[Weight]] = []


_thread = _Thread()


def settle_casts() -> None:
    """Those that this thread has not undone were meant to last."""
    while _thread.passing:
        weight = _thread.passing.pop()()
        if weight and weight.state is State.CAST:
            weight.try_to_unshare()


def _switch(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    device, dtype, _, memory_format = parse_to(*args, **kwargs)
    if not dtype or memory_format or own_modules(module):
        return
    tensors = [each for each in own_parameters(module).values() if type(each) is OffloadedTensor]
    tensors = [each for each in tensors if device in (None, each.device) and each.grad is None]
    for tensor in tensors:
        former = tensor._weight.cast_of
        if former is not None and former.dtype == dtype:
            tensor.data = former
    widened = [each for each in tensors if loses_nothing(each.dtype, dtype)]
    if widened:
        settle_casts()
    for tensor in widened:
        weight = tensor._weight
        if weight.state is State.ON_HOST:  # or others hold it, and could write to it
            former = wrap(weight, tensor)
            with inference_mode(False):
                tensor.data = replacement_for(weight, former.to(dtype), cast_of=former)
            _thread.passing.append(weakref.ref(tensor._weight))


def _type_after(convert: Convert, tensor: torch.Tensor) -> torch.dtype | None:
    """If that is all that changes."""
    if getattr(convert, "__module__", None) != nn.Module.__module__:
        return None
    before = torch.empty((2,) * tensor.dim(), dtype=tensor.dtype, device=tensor.device)
    after = convert(before)
    is_cast = after.dtype != before.dtype and after.device == before.device
    return after.dtype if is_cast and after.is_contiguous() else None


def _left_in_file(convert: Convert, tensor: OffloadedTensor) -> OffloadedTensor | None:
    old = tensor._weight
    if old.source.takes_ram and not old.source.origin:
        return None
    is_whole = tensor.is_contiguous() and tensor.nbytes == old.size
    if not (is_whole and (dtype := _type_after(convert, tensor))):
        return None
    if old.catch_up() or old.state is not State.ON_HOST:
        return None
    if not (source := cast_of(old.source, tensor.dtype, dtype, old.model.device)):
        return None
    like = torch.empty(tensor.shape, dtype=dtype, device="meta")
    new = Weight(old.model, old.name, source, old.role, [like])
    new.segment.work, new.segment.is_embedding = old.segment.work, old.segment.is_embedding
    result = wrap(new, like)
    if isinstance(tensor, nn.Parameter):  # so that torch assigns it to that one's data
        result.__class__ = Untraceable
    return result


def converted(convert: Convert, tensor: torch.Tensor) -> Any:
    """One tensor's part in a module's `to`, `half` and the like."""
    cast = _left_in_file(convert, tensor) if type(tensor) is OffloadedTensor else None
    return convert(tensor) if cast is None else cast


def to_in_passing(module: nn.Module, to: Any, /, *args: Any, **kwargs: Any) -> Any:
    _switch(module, args, kwargs)
    return to(*args, **kwargs)
