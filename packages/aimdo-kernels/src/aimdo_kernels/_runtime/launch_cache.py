"""Repeats a call's launches for any later call whose tensors are laid out alike.

Checking arguments, and Triton's own way to a launch, take the host longer than most of these
kernels take the GPU. A call gets a recipe only if its kernels touch nothing but its arguments and
memory that it has called its `own`. So one that copies a tensor, or draws noise, gets none.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from aimdo_core.torch_compat.plain_tensors import elements_spanned

from .targets import INTERPRETED

# Each new count of tokens makes new ones.
MAX_RECIPES = 4096
# Triton compiles a kernel anew for addresses that are not multiples of this.
ALIGNMENT = 16
_PLAIN = (Tensor, torch.nn.Parameter)

Work = Callable[[], Any]


class _Launch(NamedTuple):
    built: Any
    programs: int
    arguments: list[Any]
    places: list[tuple[int, int]]  # an argument, and the tensor whose address it is


class Recipe:
    """It numbers its tensors: first the arguments, and then its own."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.conditions: list[tuple[Callable[..., bool], list[int]]] = []
        self.makers: list[Callable[[], Tensor]] = []
        self.launches: list[_Launch] = []
        self.changed: list[int] = []
        self.result: int | list[int] = 0

    def suits(self, tensors: list[Tensor]) -> bool:
        for test, numbers in self.conditions:
            if not test(*[tensors[number] for number in numbers]):
                return False
        return True

    def follow(self, given: list[Tensor]) -> Any:
        tensors = given + [make() for make in self.makers]
        stream = 0 if INTERPRETED else triton.runtime.driver.active.get_current_stream(self.ordinal)
        for built, programs, template, places in self.launches:
            arguments = template.copy()
            for place, number in places:
                arguments[place] = tensors[number].data_ptr()
            how = (stream, built.function, built.packed_metadata, None, None, None)
            built.run(programs, 1, 1, *how, *arguments)
        for number in self.changed:
            torch.autograd.graph.increment_version(tensors[number])
        result = self.result
        return tensors[result] if isinstance(result, int) else tuple([tensors[n] for n in result])


class _Draft:
    def __init__(self, tensors: list[Tensor], ordinal: int) -> None:
        self.recipe, self.tensors, self.given = Recipe(ordinal), list(tensors), len(tensors)
        self.numbers = {each.data_ptr(): number for number, each in enumerate(tensors)}
        # Of two at one address, there is no telling which a kernel was given.
        self.is_whole = len(self.numbers) == len(tensors)

    def number_of(self, tensor: Tensor) -> int:
        self.is_whole &= tensor.data_ptr() in self.numbers
        return self.numbers.get(tensor.data_ptr(), 0)

    def note_result(self, result: Tensor) -> int:
        """If it is a view of our own, that is made in its shape at once."""
        number = self.number_of(result)
        whole = self.tensors[number]
        if result is not whole:
            spans = {(t.dtype, elements_spanned(t.shape, t.stride())) for t in (result, whole)}
            self.is_whole &= number >= self.given and len(spans) == 1
            if self.is_whole:
                self.recipe.makers[number - self.given] = _maker_of(result)
        return number

    def during(self, action: Work) -> Any:
        try:
            _thread.draft = self
            return action()
        finally:
            _thread.draft = None

    def finish(self, key: object, work: Work) -> Any:
        result = self.during(work)
        note = self.note_result
        self.recipe.result = note(result) if isinstance(result, Tensor) else [*map(note, result)]
        if self.is_whole:
            if len(known) >= MAX_RECIPES:
                known.clear()
            known[key] = self.recipe
        return result


class _Thread(threading.local):
    draft: _Draft | None = None


_thread = _Thread()
known: dict[object, Recipe] = {}


def _maker_of(tensor: Tensor) -> Callable[[], Tensor]:
    like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), **like)


def remembering(plan: Callable[..., Work]) -> Callable[..., Work]:
    def plan_once(*args: Any, **kwargs: Any) -> Work:
        ordinal = -1 if INTERPRETED else torch.cuda.current_device()
        parts, tensors = [plan, ordinal, torch.is_grad_enabled(), *kwargs], []
        try:
            for each in (*args, *kwargs.values()):
                if type(each) in _PLAIN:
                    tensors.append(each)
                    parts += (each.shape, each.stride(), each.dtype, each.device, each.is_neg())
                    parts += (each.requires_grad, each.data_ptr() % ALIGNMENT)
                elif isinstance(each, Tensor):
                    raise TypeError
                else:
                    parts += (type(each), each)
            recipe = known.get(key := tuple(parts))
        except (RuntimeError, TypeError):  # a subclass, a tensor with no memory, or a list
            key = None
        if key is None:
            return plan(*args, **kwargs)
        if recipe and recipe.suits(tensors):
            return partial(recipe.follow, tensors)
        draft = _Draft(tensors, ordinal)
        return partial(draft.finish, key, draft.during(partial(plan, *args, **kwargs)))

    return plan_once


# ---- For the operations to call ----


def own(tensor: Tensor) -> Tensor:
    """For one that is new and empty."""
    return _note_own(tensor, _maker_of)


def own_zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    make = partial(torch.zeros, (), dtype=dtype, device=device)
    return _note_own(make(), lambda tensor: make)


def _note_own(tensor: Tensor, maker_of: Callable[[Tensor], Callable[[], Tensor]]) -> Tensor:
    if draft := _thread.draft:
        draft.numbers[tensor.data_ptr()] = len(draft.tensors)
        draft.tensors.append(tensor)
        draft.recipe.makers.append(maker_of(tensor))
    return tensor


def changed(tensor: Tensor) -> None:
    """For an argument that a kernel has written to."""
    torch.autograd.graph.increment_version(tensor)
    if draft := _thread.draft:
        draft.recipe.changed.append(draft.number_of(tensor))


def provided(test: Callable[..., bool], *tensors: Tensor) -> None:
    """The plan depends on more than the layouts of these arguments. `test` must not hold them."""
    if draft := _thread.draft:
        draft.recipe.conditions.append((test, [*map(draft.number_of, tensors)]))


def note_launch(built: Any, programs: int, arguments: Sequence[Any]) -> None:
    """`built` is None if the launch cannot be repeated."""
    if draft := _thread.draft:
        places = [(at, draft.number_of(t)) for at, t in enumerate(arguments) if torch.is_tensor(t)]
        template = [None if torch.is_tensor(each) else each for each in arguments]
        draft.recipe.launches.append(_Launch(built, programs, template, places))
        draft.is_whole &= built is not None
