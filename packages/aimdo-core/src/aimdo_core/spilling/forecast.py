"""Learns from earlier blocks and passes what an operator allocates, and when a tensor is next used.

Time is counted in large operators. A *context* names the last few of those, and a *site* names an
operand's place in a context. Neither depends on sizes, so a growing cache keeps its site. A wrong
guess only costs time.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from aimdo_core.torch_compat.arguments import tensors_in

from .tracking import MIN_BYTES, Tracked

# Enough to tell a block's operators apart, and few enough to recur in the next block.
CONTEXT_LENGTH = 3
# Longer than a token of a large language model.
REMEMBERED_STEPS = 1024
# A small GPU does about this many multiplications while a byte crosses its bus.
WORK_PER_BYTE = 1000
# Of a move, for it to be worth making early.
LEAST_HIDDEN = 0.2
HIDDEN_SAVING = 0.5  # of a crossing, when it is
# In a tensor's own size, for it to return for good. The rest lets a cache grow.
LASTING_ROOM = 1.5
MOST_ENTRIES = 4096
# Of its largest operand, for an operator that has not been seen: as a cast to float32 takes.
GUESSED_GROWTH = 2


class Need(NamedTuple):
    results: tuple[int, ...] = ()
    temporary_bytes: int = 0
    is_known: bool = False


class Call(NamedTuple):
    """An operator with its arguments, exactly and but for their lengths."""

    exact: Hashable
    alike: Hashable
    largest_bytes: int


@dataclass
class Step:
    time: int
    context: int
    work: float
    read_bytes: int  # from RAM
    spare_bytes: int
    leaving_bytes: int

    def returnable_bytes(self) -> float:
        """What can cross the bus while it runs."""
        return self.work / WORK_PER_BYTE

    def leavable_bytes(self) -> float:
        """The bus works both ways at once."""
        return self.returnable_bytes() + self.read_bytes


class Occasion(NamedTuple):
    """Every layer's cache has the same site, and only its age tells it from the others."""

    context: int
    site: int
    age: int


class Idleness(NamedTuple):
    steps: int
    ends_in_use: bool


def describe(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    tensors = tensors_in((args, kwargs), torch.Tensor)
    shapes = [() if each.is_nested else tuple(each.shape) for each in tensors]
    given = (*args, *kwargs.values())
    types = [each for each in given if isinstance(each, (torch.dtype, torch.device))]
    forms = [
        (each.dtype, each.layout is torch.strided and each.is_contiguous()) for each in tensors
    ]
    numbers = [each if type(each) in (list, tuple) else (each,) for each in given]
    lengths = [each for group in numbers for each in group if type(each) is int]
    largest = max((each.numel() * each.element_size() for each in tensors), default=0)
    alike = (name, *types, *forms, *(shape[-1:] for shape in shapes))
    return Call((alike, *shapes, *lengths), alike, max(largest, 1))


def _remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(table) >= MOST_ENTRIES:
        del table[next(iter(table))]
    table[key] = value


def _occasion(context: int, time: int, tracked: Tracked) -> Occasion:
    return Occasion(context, tracked.site, time - tracked.last_use)


class Forecast:
    def __init__(self) -> None:
        self.now = self.context = 0
        self._names = deque[Hashable](maxlen=CONTEXT_LENGTH)
        self._steps = deque[Step](maxlen=REMEMBERED_STEPS)
        self._needs: dict[Hashable, tuple[Need, int]] = {}
        self._idleness: dict[int, Idleness] = {}
        # What moves behind an operator, if there is at most or at least so much room to spare.
        self._leaving: dict[Occasion, int] = {}
        self._returning: dict[Occasion, int] = {}
        self._least_spare = [math.inf, math.inf]  # in the last pass, and in this one
        self.owed_bytes = 0  # what weights have taken from tensors, and will in the next pass

    # ---- Operators ----

    def need_of(self, call: Call) -> Need | None:
        if known := self._needs.get(call.exact):
            return known[0]
        if not (known := self._needs.get(call.alike)):
            return None
        need, scale = known[0], call.largest_bytes / known[1]
        sizes = [int(size * scale) for size in (need.temporary_bytes, *need.results)]
        temporary_bytes, *results = (size * (size >= MIN_BYTES) for size in sizes)
        return Need(tuple(filter(None, results)), temporary_bytes)

    def note_need(self, call: Call, results: list[int], temporary_bytes: int) -> None:
        for key in (call.exact, call.alike):
            _remember(self._needs, key, (Need(tuple(results), temporary_bytes, True), call[2]))

    def note_needless(self, call: Call) -> None:
        """That says nothing of larger calls."""
        _remember(self._needs, call.exact, (Need(is_known=True), call.largest_bytes))

    def begin_step(self, name: Hashable) -> None:
        self._names.append(name)
        self.now, self.context = self.now + 1, hash(tuple(self._names))

    def note_step(self, work: float, read_bytes: int, spare_bytes: int, leaving: int) -> None:
        self._steps.append(Step(self.now, self.context, work, read_bytes, spare_bytes, leaving))
        self._least_spare[-1] = min(self._least_spare[-1], spare_bytes)

    # ---- Tensors ----

    def note_use(self, tracked: Tracked, place: int) -> None:
        if tracked.site and tracked.last_use < self.now:
            _remember(self._idleness, tracked.site, Idleness(self.now - tracked.last_use, True))
        tracked.last_use, tracked.site = self.now, hash((self.context, place))

    def note_death(self, tracked: Tracked) -> None:
        if tracked.site:
            _remember(self._idleness, tracked.site, Idleness(self.now - tracked.last_use, False))

    def worth_of_moving(self, tracked: Tracked) -> float:
        """For how long that makes room, for each crossing of the bus. So of a cache that is read in
        a cycle, the part that was read last goes, and the rest stays for good."""
        age = self.now - tracked.last_use
        idleness = self._idleness.get(tracked.site)
        if not idleness or idleness.steps < age:
            return age
        crossings = 1 + idleness.ends_in_use - HIDDEN_SAVING * bool(self._hiding_step(tracked))
        return 2 * (idleness.steps - age + 1) / crossings

    # ---- Moves behind long operators ----

    def _steps_since_use(self, tracked: Tracked) -> list[Step]:
        """The latest first."""
        since = takewhile(lambda step: step.time > tracked.last_use, reversed(self._steps))
        return [step for step in since if step.time < self.now]

    def _hiding_step(self, tracked: Tracked) -> Step | None:
        """Behind which it could best have left, beside the others that do."""

        def hidden_share(step: Step) -> float:
            return step.leavable_bytes() / (step.leaving_bytes + tracked.size)

        best = max(self._steps_since_use(tracked), key=hidden_share, default=None)
        return best if best and hidden_share(best) >= LEAST_HIDDEN else None

    def note_late_departure(self, tracked: Tracked) -> None:
        if step := self._hiding_step(tracked):
            step.leaving_bytes += tracked.size
            _remember(self._leaving, _occasion(step.context, step.time, tracked), step.spare_bytes)

    def note_late_return(self, tracked: Tracked, place: int) -> None:
        after = self._idleness.get(hash((self.context, place)))
        is_last_use = after is not None and not after.ends_in_use
        steps = self._steps_since_use(tracked)
        roomy = list(takewhile(lambda step: step.spare_bytes >= tracked.size, steps))
        if not roomy or not (is_last_use or roomy == steps):
            return
        longest = max(roomy, key=lambda step: step.work)
        if longest.returnable_bytes() >= tracked.size * LEAST_HIDDEN:
            counted = (step for step in roomy if step.time >= longest.time or not is_last_use)
            margin = longest.spare_bytes - min(step.spare_bytes for step in counted)
            _remember(self._returning, _occasion(longest.context, longest.time, tracked), margin)

    def should_leave(self, tracked: Tracked, spare_bytes: int) -> bool:
        then = self._leaving.get(_occasion(self.context, self.now, tracked))
        return then is not None and spare_bytes < then + tracked.size // 2

    def should_return(self, tracked: Tracked, spare_bytes: int) -> bool:
        """A move that nothing hides must be for good, or it would only push another tensor out."""
        margin = self._returning.get(_occasion(self.context, self.now, tracked))
        if margin is not None and spare_bytes >= tracked.size + margin:
            return True
        lasting_bytes = min(spare_bytes, *self._least_spare) - self.owed_bytes
        return lasting_bytes >= tracked.size * LASTING_ROOM

    def note_return(self, size: int) -> None:
        self._least_spare = [each - size for each in self._least_spare]

    def begin_pass(self) -> None:
        """The next may have room for what the last had to spill. And a cache that a token wants
        back must not return behind the prompt's last block, or it would behind each of them."""
        self._leaving.clear()
        self._steps.clear()
        self._least_spare = [self._least_spare[-1], math.inf]
