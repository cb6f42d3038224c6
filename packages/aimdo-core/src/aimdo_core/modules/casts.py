"""Casts that last for one call of a layer, as those of diffusers' layerwise casting do.

`layer.to(wider)` reads the weights on the device. If `layer.to(as_before)` follows with nothing
written in between, that gives back the very same bytes, so the host copy never changes.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import nn

from aimdo_core.tensor.offloaded import OffloadedTensor, replacement_for, wrap
from aimdo_core.torch_compat.internals import inference_mode, own_modules, own_parameters, parse_to
from aimdo_core.weights.weight import State, Weight


class _Thread(threading.local):
    def __init__(self) -> None:
        self.passing: list[weakref.ref[Weight]] = []


_thread = _Thread()


@functools.cache
def loses_nothing(narrow: torch.dtype, wide: torch.dtype) -> bool:
    floats = narrow.is_floating_point and wide.is_floating_point
    if not floats or narrow.itemsize >= wide.itemsize:
        return False
    old, new = torch.finfo(narrow), torch.finfo(wide)
    finer = new.eps <= old.eps and new.tiny * new.eps <= old.tiny * old.eps
    return finer and new.max >= old.max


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


def to_in_passing(module: nn.Module, to: Any, /, *args: Any, **kwargs: Any) -> Any:
    _switch(module, args, kwargs)
    return to(*args, **kwargs)
