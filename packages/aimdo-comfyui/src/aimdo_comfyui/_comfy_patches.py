"""ComfyUI's patches, and what it takes to apply them apart from the model that has them."""

from __future__ import annotations

import copy
import logging
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from aimdo_core.base.interrupts import Result, then_always

Tensor = Any


def map_tensors(patches: Any, function: Callable[[Tensor], object]) -> Any:
    """A copy of a key's patches. A merge nests the other model's, and an adapter has its own."""
    if type(patches) in (list, tuple):
        return type(patches)([map_tensors(each, function) for each in patches])
    if hasattr(patches, "calculate_weight") and hasattr(patches, "weights"):
        adapter = copy.copy(patches)
        adapter.weights = map_tensors(patches.weights, function)
        return adapter
    return patches if patches is None else function(patches)


def failing_if_exhausted(apply: Callable[[], Result]) -> Result:
    """An adapter only logs an error, and so would leave its weight unpatched for want of room."""
    import torch

    thread, root = threading.get_ident(), logging.getLogger()

    def raise_again(record: logging.LogRecord) -> bool:
        error, is_ours = sys.exc_info()[1], threading.get_ident() == thread
        if is_ours and isinstance(error, torch.OutOfMemoryError) and error is not earlier:
            raise error
        return True

    earlier = sys.exc_info()[1]
    root.addFilter(raise_again)
    return then_always(apply, lambda: root.removeFilter(raise_again))


class Use(NamedTuple):
    """What a layer asks for, as the arguments of RESOLVE that follow it."""

    dtype: Any
    device: Any
    bias_dtype: Any
    compute_dtype: Any
    want_requant: bool
    return_weights: bool = True

    def of(self, name: str) -> Use:
        return self._replace(dtype=self.bias_dtype) if name == "bias" else self


def gathered_copy(wrapper: Tensor) -> tuple[Tensor, Tensor]:
    """Of a quantised weight, and the bytes that its parts then lie in, as in a VBAR."""
    import torch

    theirs = sys.modules["comfy.memory_management"]
    size = theirs.vram_aligned_size(wrapper)
    memory = torch.empty(size, dtype=torch.uint8, device=wrapper.device)
    [copied] = theirs.interpret_gathered_like([wrapper], memory)
    copied.copy_(wrapper)
    return copied, memory


class WholePatch:
    """The older patcher patches a weight as it moves it to the device. It and its layer change, so
    that code is given stand-ins."""

    def __init__(self, patcher: Any, layer: Any, key: str) -> None:
        self._move, self._key = type(patcher).patch_weight_to_device, key
        # A quantised layer converts its own weight, by its settings.
        self._layer = object.__new__(type(layer))
        for name, value in vars(layer).items():
            if isinstance(value, (dict, list, set)):  # its weights, or hooks that hold the model
                vars(self._layer)[name] = {} if isinstance(value, dict) else type(value)()
            elif not callable(value):
                vars(self._layer)[name] = value

    def apply(self, patches: Any, weight: Tensor) -> Tensor:
        key, (*path, name) = self._key, self._key.split(".")
        model = layer = object.__new__(type(self._layer))
        vars(layer).update(vars(self._layer), _parameters={name: weight})
        for step in reversed(path):
            model = SimpleNamespace(**{step: model})
        patcher = SimpleNamespace(
            model=model, patches={key: patches}, backup={key: None}, weight_inplace_update=False
        )
        self._move(patcher, key, device_to=weight.device)
        return getattr(layer, name)
