"""Repeats a call's launches for any later call whose tensors are laid out alike.

Checking arguments, and Triton's own way to a launch, take the host longer than most of these
kernels take the GPU. A call is cached only if its kernels touch nothing but its arguments and
its `tracked` allocations. So one that copies a tensor, or draws noise, is not.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from aimdo_core.torch_compat.internals import kernel_on
from aimdo_core.torch_compat.plain_tensors import elements_spanned

from .targets import INTERPRETED

# Each new count of tokens makes new ones.
MAX_ENTRIES = 4096
# Triton compiles a kernel anew for addresses that are not multiples of this.
ALIGNMENT = 16
_PLAIN = (Tensor, torch.nn.Parameter)

Work = Callable[[], Any]


class _Launch(NamedTuple):
    built: Any
    programs: int
    arguments: list[Any]
    places: list[tuple[int, int]]  # an argument, and the tensor whose address it is


class CachedLaunch:
    """It numbers its tensors: first the arguments, and then those that it allocates."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.conditions: list[tuple[Callable[..., bool], list[int]]] = []
        self.allocators: list[Callable[[], Tensor]] = []
        self.launches: list[_Launch] = []
        self.dirty: list[int] = []
        self.result: int | list[int] = 0

    def matches(self, tensors: list[Tensor]) -> bool:
        for test, numbers in self.conditions:
            if not test(*[tensors[number] for number in numbers]):
                return False
        return True

    def replay(self, given: list[Tensor]) -> Any:
        tensors = given + [make() for make in self.allocators]
        stream = 0 if INTERPRETED else triton.runtime.driver.active.get_current_stream(self.ordinal)
        for built, programs, template, places in self.launches:
            arguments = template.copy()
            for place, number in places:
                arguments[place] = tensors[number].data_ptr()
            kernel_on(built, programs, 1, stream)(*arguments)
        for number in self.dirty:
            torch.autograd.graph.increment_version(tensors[number])
        result = self.result
        return tensors[result] if isinstance(result, int) else tuple([tensors[n] for n in result])


class _Recorder:
    def __init__(self, tensors: list[Tensor], ordinal: int) -> None:
        self.entry, self.tensors, self.given = CachedLaunch(ordinal), list(tensors), len(tensors)
        self.numbers = {each.data_ptr(): number for number, each in enumerate(tensors)}
        # Of two at one address, there is no telling which a kernel was given.
        self.is_replayable = len(self.numbers) == len(tensors)

    def number_of(self, tensor: Tensor) -> int:
        self.is_replayable &= tensor.data_ptr() in self.numbers
        return self.numbers.get(tensor.data_ptr(), 0)

    def note_result(self, result: Tensor) -> int:
        """If it is a view of a tracked tensor, that is allocated in its shape at once."""
        number = self.number_of(result)
        whole = self.tensors[number]
        if result is not whole:
            spans = {(t.dtype, elements_spanned(t.shape, t.stride())) for t in (result, whole)}
            self.is_replayable &= number >= self.given and len(spans) == 1
            if self.is_replayable:
                self.entry.allocators[number - self.given] = _allocator_of(result)
        return number

    def during(self, action: Work) -> Any:
        try:
            _thread.recorder = self
            return action()
        finally:
            _thread.recorder = None

    def finish(self, key: object, work: Work) -> Any:
        result = self.during(work)
        note = self.note_result
        self.entry.result = note(result) if isinstance(result, Tensor) else [*map(note, result)]
        if self.is_replayable:
            if len(cache) >= MAX_ENTRIES:
                cache.clear()
            cache[key] = self.entry
        return result


class _Thread(threading.local):
    recorder: _Recorder | None = None


_thread = _Thread()
cache: dict[object, CachedLaunch] = {}


def _allocator_of(tensor: Tensor) -> Callable[[], Tensor]:
    like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), **like)


def cached(plan: Callable[..., Work]) -> Callable[..., Work]:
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
            entry = cache.get(key := tuple(parts))
        except (RuntimeError, TypeError):  # a subclass, a tensor with no memory, or a list
            key = None
        if key is None:
            return plan(*args, **kwargs)
        if entry and entry.matches(tensors):
            return partial(entry.replay, tensors)
        recorder = _Recorder(tensors, ordinal)
        return partial(recorder.finish, key, recorder.during(partial(plan, *args, **kwargs)))

    return plan_once


# ---- For the operations to call ----


def tracked(tensor: Tensor) -> Tensor:
    """For one that is new and empty. A replay allocates its like."""
    return _track(tensor, _allocator_of)


def tracked_zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    make = partial(torch.zeros, (), dtype=dtype, device=device)
    return _track(make(), lambda tensor: make)


def _track(tensor: Tensor, allocator_of: Callable[[Tensor], Callable[[], Tensor]]) -> Tensor:
    if recorder := _thread.recorder:
        recorder.numbers[tensor.data_ptr()] = len(recorder.tensors)
        recorder.tensors.append(tensor)
        recorder.entry.allocators.append(allocator_of(tensor))
    return tensor


def mark_dirty(tensor: Tensor) -> None:
    """For an argument that a kernel has written to."""
    torch.autograd.graph.increment_version(tensor)
    if recorder := _thread.recorder:
        recorder.entry.dirty.append(recorder.number_of(tensor))


def replay_only_if(test: Callable[..., bool], *tensors: Tensor) -> None:
    """The plan depends on more than the layouts of these arguments. `test` must not hold them."""
    if recorder := _thread.recorder:
        recorder.entry.conditions.append((test, [*map(recorder.number_of, tensors)]))


def note_launch(built: Any, programs: int, arguments: Sequence[Any]) -> None:
    """`built` is None if the launch cannot be repeated."""
    if recorder := _thread.recorder:
        places = [(i, recorder.number_of(t)) for i, t in enumerate(arguments) if torch.is_tensor(t)]
        template = [None if torch.is_tensor(each) else each for each in arguments]
        recorder.entry.launches.append(_Launch(built, programs, template, places))
        recorder.is_replayable &= built is not None
