"""How ComfyUI's two patchers compute a patched weight, apart from the model that has it.

Their functions read a layer or a patcher, which change. So they are given stand-ins that hold only
the tensors of one call.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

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


class DynamicPatch:
    """ComfyUI patches a resident weight in the dtypes of its first use, which gets the result as
    it is. Later uses get it rounded to the weight's own dtype."""

    def __init__(self, layer: Any, name: str) -> None:
        function = getattr(layer, f"{name}_lowvram_function")
        self._kind, self._key, self._seed_key = type(function), function.key, layer.seed_key
        # They change what the patches are applied to, and are the caller's to apply.
        self._functions = [lambda weight: weight] if getattr(layer, f"{name}_function") else []

    def apply(
        self, resolve: Callable[..., Any], use: Use, patches: Any, weight: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """To `weight`, which lies in `memory`. Returns it for its first use, and for the others."""
        state = {"resident": False, "signature": True, "needs_cast": False}
        layer = SimpleNamespace(
            _prefetch=state | {"xfer_dest": memory, "cast_geometry": [weight, None]},
            weight_lowvram_function=self._kind(self._key, {self._key: patches}),
            weight_function=self._functions,
            seed_key=self._seed_key,
        )
        return resolve(layer, *use)[0], layer._v_weight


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
    """The other patcher patches a weight as it moves it to the device."""

    def __init__(self, patcher: Any, layer: Any, key: str) -> None:
        self._move, self._key = type(patcher).patch_weight_to_device, key
        # A quantised layer converts its own weight, by its settings.
        self._layer = object.__new__(type(layer))
        plain = {name: value for name, value in vars(layer).items() if not callable(value)}
        vars(self._layer).update(plain, _parameters={}, _buffers={}, _modules={})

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
