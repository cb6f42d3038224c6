"""What a saver is given in place of a weight, so that it neither loads nor uploads it."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.plain_tensors import bare, copy_sign_bits, geometry_of, span_of
from aimdo_core.weights.saving import bytes_to_save, one_copy
from aimdo_core.weights.weight import Weight

from .deferred import Deferred, Recipe, bytes_like
from .identity import own_class
from .offloaded import WeightView

_aten = torch.ops.aten
# They only move bytes, so the host gives the device's bits.
_COPYING = {_aten.clone, _aten.cat, _aten.stack, _aten.index_select}


def _memory_of(tensor: object) -> Weight | Recipe | None:
    """None if its own storage serves as well."""
    if isinstance(tensor, Deferred):
        return tensor._recipe
    weight: Weight | None = getattr(tensor, "_weight", None)
    return weight if isinstance(tensor, WeightView) and weight and not weight.shared else None


def on_host(tensor: Any) -> Any:
    """An ordinary CPU tensor with its values, which must not be written to."""
    if not (memory := _memory_of(tensor)):
        return tensor
    template = bare(tensor)
    read = memory.read if isinstance(memory, Recipe) else partial(bytes_to_save, memory)
    with internals.inference_mode(False):
        if not template.numel():
            return torch.empty(template.shape, dtype=template.dtype, device="cpu")
        flat = read(*span_of(template)).cpu().view(template.dtype)
        return copy_sign_bits(template, flat.as_strided(template.shape, template.stride()))


class Placeholder:
    """Answers what savers ask to find tied tensors. Its addresses lead nowhere, and so it is no
    tensor, which somebody might print."""

    device = torch.device("cpu")

    def __init__(self, memory: Weight | Recipe, geometry: torch.Tensor) -> None:
        self._memory, self._geometry = memory, geometry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._geometry, name)

    def __getitem__(self, index: Any) -> Placeholder:
        return Placeholder(self._memory, self._geometry[index])

    def view(self, *shape: Any) -> Placeholder:
        return Placeholder(self._memory, self._geometry.view(*shape))

    def data_ptr(self) -> int:
        return id(self._memory) + span_of(self._geometry)[0]

    def untyped_storage(self) -> SimpleNamespace:
        """No real one begins where a Python object does."""
        return SimpleNamespace(data_ptr=lambda: id(self._memory), nbytes=lambda: self._memory.size)


def placeholder_for(tensor: Any) -> Any:
    memory = _memory_of(tensor)
    return Placeholder(memory, geometry_of(bare(tensor), memory.size)) if memory else tensor


class _Rearranged(Deferred):
    """Copies of it are deferred too."""

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket not in _COPYING or "out" in kwargs:
            return super()._run(func, args, kwargs)
        sources = tensors_in(args, Deferred)
        # The others may change meanwhile.
        args = map_tensors(lambda t: t if isinstance(t, Deferred) else t.to("cpu", copy=True), args)
        result = func(*map_tensors(_geometry, args), **kwargs)
        copy = _Copy(partial(_copy_on_host, func, args, kwargs, result))
        recipe = Recipe(span_of(result)[1], sources[0].device, copy.read)
        for source in sources:
            source._recipe.readers.add(recipe)
        return cls.of(recipe, result)


class _Copy:
    def __init__(self, make: partial[torch.Tensor]) -> None:
        self._make = make

    def read(self, begin: int, end: int) -> torch.Tensor:
        return one_copy(self, self._make)[begin:end]


def _geometry(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.geometry() if isinstance(tensor, Deferred) else tensor.to("meta")


def _copy_on_host(func: Any, args: Any, kwargs: Any, template: torch.Tensor) -> torch.Tensor:
    return bytes_like(template, func(*map_tensors(on_host, args), **kwargs))


def with_deferred_copies(tensors: dict[str, Any]) -> dict[str, Any]:
    """For a saver that rearranges all of them before it writes any. They must not change."""
    recipes: dict[Weight, Recipe] = {}

    def defer(tensor: Any) -> Any:
        if not isinstance(weight := _memory_of(tensor), Weight) or own_class(tensor):
            return tensor
        if weight not in recipes:
            recipes[weight] = Recipe(weight.size, tensor.device, partial(bytes_to_save, weight))
        return _Rearranged.of(recipes[weight], tensor)

    return {name: defer(tensor) for name, tensor in tensors.items()}
