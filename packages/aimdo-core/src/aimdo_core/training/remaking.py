"""Knows how a cast or dequantised weight was made, so that autograd need not keep it.

An operator on weights and small tensors alone gives its result a recipe, and so does one on such
results. To see those, the thread's operators are intercepted until something else reads them.
"""

from __future__ import annotations

import functools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.base.sizes import KIB
from aimdo_core.spilling import interception
from aimdo_core.spilling.tracking import is_claimed
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense, wrap
from aimdo_core.tensor.traits import traits_of
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.plain_tensors import bare, bytes_of, geometry_of, view_like
from aimdo_core.weights.weight import State

SMALL_BYTES = 64 * KIB  # as scales are, which a recipe keeps a copy of
# With element-wise operators, they give the same bits every time.
_REARRANGING = {
    *(internals.HIDDEN_COPY, "to", "type_as", "clone", "contiguous", "reshape", "flatten", "cat"),
    *("concat", "stack", "index", "index_select", "gather", "repeat_interleave"),
    *("__and__", "__or__", "__xor__", "__lshift__", "__rshift__"),
}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recipes = weakref.WeakKeyDictionary[torch.UntypedStorage, "Recipe"]()


_thread = _Thread()


def forget() -> None:
    """As a call ends, or a result that the program keeps would keep the model."""
    _thread.recipes.clear()


@functools.cache
def _may_be_repeated(operator: Any) -> bool:
    name, traits = operator.overloadpacket.__name__, traits_of(operator)
    if traits.written or traits.untrusted or torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    return torch.Tag.pointwise in operator.tags or name in _REARRANGING or "dequant" in name


class Recipe:
    """Of one storage. Its weights have it `keep` its bytes before they change."""

    def __init__(self, operator: Any, arguments: Any, device: torch.device) -> None:
        self._operator, self._arguments = operator, arguments
        kind = device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._kept: Tensor | None = None

    def keep(self) -> None:
        self._kept, self._arguments = self.make({}), None

    def make(self, made: dict[Recipe, Tensor]) -> Tensor:
        if self._kept is not None:
            return self._kept
        if self not in made:
            args, kwargs = _fill(self._arguments, made)
            with (
                torch.autocast(*self._autocast, cache_enabled=False),
                internals.inference_mode(False),
            ):
                internals.set_grad_enabled(False)
                made[self] = bytes_of(self._operator(*args, **kwargs).untyped_storage())
        return made[self]


@dataclass(frozen=True)
class Remade:
    """A tensor over such a storage."""

    recipe: Recipe
    geometry: Tensor

    def make(self, made: dict[Recipe, Tensor]) -> Tensor:
        return view_like(self.geometry, self.recipe.make(made))


def _fill(value: Any, made: dict[Recipe, Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_fill(each, made) for each in value]
    if isinstance(value, dict):
        return {name: _fill(each, made) for name, each in value.items()}
    return value.make(made) if isinstance(value, Remade) else value


def _recipe(operator: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Recipe:
    weights = []

    def stand_in(tensor: Tensor) -> Any:
        if made := remade(tensor):
            return made
        if not isinstance(tensor, OffloadedTensor):
            return bare(tensor).detach().clone()
        weights.append(tensor._weight)
        return wrap(tensor._weight, bare(tensor))

    recipe = Recipe(operator, map_tensors(stand_in, (args, kwargs)), device)
    for weight in weights:
        weight.add_reader(recipe)
    return recipe


def remade(tensor: Tensor) -> Remade | None:
    """None if it has no recipe, or has been written to since it was made."""
    if isinstance(tensor, OffloadedTensor):
        weight = tensor._weight
        if weight.state is not State.CAST or isinstance(tensor, nn.Parameter):
            return None
        recipe = _recipe(
            internals.TO_COPY, (weight.cast_of,), {"dtype": tensor.dtype}, tensor.device
        )
        return Remade(recipe, geometry_of(tensor, weight.size))
    if not _thread.recipes or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if not (is_dense(tensor := bare(tensor)) and internals.is_copy_on_write(tensor)):
        return None
    found = _thread.recipes.get(storage := tensor.untyped_storage())
    if not found or is_claimed(storage):  # a move sets the same mark
        return None
    return Remade(found, geometry_of(tensor, storage.nbytes()))


def _is_weight(tensor: Tensor) -> bool:
    if isinstance(tensor, OffloadedTensor):
        return tensor._weight.state is State.ON_HOST and not tensor._weight.is_exposed
    return bool(remade(tensor))


def note(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Returns whether the result has been given a recipe."""
    if not (_may_be_repeated(operator) and is_dense(result)):
        return False
    tensors = tensors_in((args, kwargs), Tensor)
    others = [each for each in tensors if not _is_weight(each)]
    if len(others) == len(tensors) or result.device != tensors[0].device:
        return False
    if not all(is_dense(each) and each.nbytes < SMALL_BYTES for each in others):
        return False
    with interception.unseen(), internals.without_function_modes():
        if any(internals.is_alias_of(result, each) for each in tensors) or remade(result):
            return False
        _thread.recipes[result.untyped_storage()] = _recipe(operator, args, kwargs, result.device)
        internals.lazy_clone(result.detach())  # the mark shows any write, even through `.data`
    return True


def ends_making(operator: Any, args: Any) -> bool:
    """For an operator whose result has no recipe."""
    is_product = not (operator.is_view or _may_be_repeated(operator))
    return is_product and any(map(_is_weight, tensors_in(args, Tensor)))
