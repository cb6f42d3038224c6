"""Runs one of torch's optimisers on a few parameters at a time, with its own kernels.

Each of its operators goes over all the state, so what is in RAM would cross the bus many times. In
parts it crosses once each way, while other parts compute, and temporaries are as small as a part.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aimdo_core.base.sizes import MIB, round_down
from aimdo_core.spilling.transfers import Storage
from aimdo_core.tensor.dispatch import before_write, note_whole_uses
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense, plain_at
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import span_of
from aimdo_core.torch_compat.storage_layout import address_of
from aimdo_core.weights.leasing import Leases
from aimdo_core.weights.weight import Weight
from aimdo_core.weights.writing import fit_together, may_be_written_in_place, run_writing

from .room import StepRoom

# Of a parameter, in one call. Fewer would let the host set the pace.
LEAST_PART_BYTES, CARD_PER_PART = 32 * MIB, 192
CARD_PER_RESIDENT_PART = 32  # where nothing crosses the bus, and only temporaries count
CARD_PER_LEASES = 16  # of a part's weights, which are on the device together
RING_PER_PART, MOST_STREAMED = 4, 16  # of those that stream, so that the ring can fetch ahead
# So that each element has the place in a vector that it has in the whole.
ELEMENT_STEP = 1 << 16
PARAMETERS, GRADIENTS = 0, 1  # among the lists

Lists = list[list[Any]]


@dataclass(eq=False)
class _Copy:
    """In VRAM, of a tensor in RAM."""

    original: Tensor
    tensor: Tensor
    storage: Storage
    number: int

    @property
    def in_ram(self) -> int:
        return address_of(self.original.untyped_storage()) + span_of(self.original)[0]


@dataclass(eq=False)
class _Part:
    """One call: of whole parameters, or of a run of one's elements."""

    places: list[int]
    run: slice | None = None
    is_last: bool = True  # of its parameters
    lists: Lists = field(default_factory=list)
    copies: list[_Copy] = field(default_factory=list)


def _runs_of(place: int, count: int, most: int) -> Iterator[_Part]:
    step = max(round_down(most, ELEMENT_STEP), ELEMENT_STEP)
    for begin in range(0, count, step):
        yield _Part([place], slice(begin, begin + step), is_last=begin + step >= count)


def _weight_of(parameter: Tensor) -> Weight | None:
    """None if it is to be left to dispatch."""
    if type(parameter) is not OffloadedTensor:
        return None
    weight = parameter._weight
    before_write(weight)
    if not (fit_together([weight]) and may_be_written_in_place(weight)):
        return None
    note_whole_uses([weight])
    return weight


class Step:
    def __init__(
        self,
        room: StepRoom,
        call: Callable[[Lists], None],
        lists: Lists,
        *,
        by_elements: bool,
        writes_gradients: bool,
    ) -> None:
        """Each list has an entry for each parameter. An optimiser that works `by_elements` treats
        each on its own."""
        self._room, self._transfers, self._call, self._lists = room, room.transfers, call, lists
        self._by_elements, self._writes_gradients = by_elements, writes_gradients
        entries = (each for entries in lists for each in entries if type(each) is Tensor)
        may_be_in_ram = entries if room.spiller.info().lent_bytes else ()
        self._in_ram = {id(each) for each in may_be_in_ram if self._is_in_ram(each)}
        self._weights = list(map(_weight_of, lists[PARAMETERS]))
        self._waiting = deque(self._plan())  # the parts that have not been fetched for
        self._fetched = deque[_Part]()
        self._leaving = deque[_Copy]()

    # ---- Parts ----

    def _is_in_ram(self, tensor: Tensor) -> bool:
        is_plain = tensor.dim() > 0 and is_dense(tensor) and tensor.is_contiguous()
        return is_plain and self._transfers.is_in_ram(tensor.untyped_storage())

    def _may_be_cut(self, place: int) -> bool:
        parameter, *others = (each[place] for each in self._lists)
        if not (self._by_elements and self._weights[place] and parameter.is_contiguous()):
            return False
        return all(
            type(each) is Tensor
            and is_dense(each)
            and (not each.dim() or (each.shape == parameter.shape and each.is_contiguous()))
            for each in others
        )

    def _plan(self) -> Iterator[_Part]:
        card_bytes, device = self._room.card_bytes, self._room.device
        leasable_bytes = min(card_bytes, device.limits.capacity) // CARD_PER_LEASES + 1
        ring_bytes = device.plan.ring_bytes // RING_PER_PART + 1
        places, filled = list[int](), 0.0  # the share of a part that they take
        for place, weight in enumerate(self._weights):
            parameter, slot = self._lists[PARAMETERS][place], weight and weight.segment.slot
            streams = bool(weight and not (slot and slot.is_resident()))
            crosses = streams or any(id(each[place]) in self._in_ram for each in self._lists)
            most_bytes = card_bytes // (CARD_PER_PART if crosses else CARD_PER_RESIDENT_PART)
            most_bytes = max(most_bytes, LEAST_PART_BYTES)
            size = parameter.numel() * parameter.element_size()
            share = size / min(most_bytes, leasable_bytes)
            share = max(share, size / ring_bytes, 1 / MOST_STREAMED) if streams else share
            if places and filled + share > 1:
                yield _Part(places)
                places, filled = [], 0.0
            if size > 2 * most_bytes and self._may_be_cut(place):
                yield from _runs_of(
                    place, parameter.numel(), most_bytes // parameter.element_size()
                )
            else:
                places, filled = [*places, place], filled + share
        if places:
            yield _Part(places)

    # ---- State in RAM ----

    def _entry(self, part: _Part, entry: Any) -> Any:
        if part.run and not entry.dim():  # a count of steps, which every call advances
            return entry if part.is_last else entry.clone()
        is_in_ram = id(entry) in self._in_ram
        entry = entry.view(-1)[part.run] if part.run else entry
        if not is_in_ram:
            return entry
        if (storage := self._transfers.allocate(entry.nbytes, in_ram=False)) is None:
            return entry  # which kernels reach where it is
        copy = _Copy(entry, entry.new_empty(0).set_(storage, 0, entry.shape), storage, -1)
        part.copies.append(copy)
        copy.number = self._transfers.copy(address_of(storage), copy.in_ram, entry.nbytes)
        return copy.tensor

    def _fetch_ahead(self) -> None:
        def ahead_bytes() -> int:
            return sum(copy.tensor.nbytes for part in self._fetched for copy in part.copies)

        while self._waiting and (
            len(self._fetched) < 2 or 0 < ahead_bytes() < self._room.window_bytes
        ):
            self._fetched.append(part := self._waiting.popleft())
            part.lists = [
                [self._entry(part, each[at]) for at in part.places] for each in self._lists[1:]
            ]

    def _send_back(self, part: _Part, versions: dict[int, int]) -> None:
        earlier = len(self._leaving)
        for copy in part.copies:
            version = versions.get(id(copy.tensor))
            if version is None or version != internals.version_of(copy.tensor):
                self._leaving.append(copy)
                copy.number = self._transfers.copy(
                    copy.in_ram, address_of(copy.storage), copy.tensor.nbytes
                )
        part.lists, part.copies = [], []
        for _ in range(earlier):
            if sum(each.tensor.nbytes for each in self._leaving) <= self._room.window_bytes:
                break
            self._await(self._leaving[0])
            self._leaving.popleft()

    def _await(self, copy: _Copy) -> None:
        self._transfers.await_copy(copy.number, self._room.device.current_stream())

    # ---- Running ----

    def run(self) -> None:
        try:
            while self._waiting or self._fetched:
                self._fetch_ahead()
                places = self._fetched[0].places
                weights = list(dict.fromkeys(filter(None, (self._weights[at] for at in places))))
                if run_writing(weights, [], partial(self._run_leased, places)) is NotImplemented:
                    self._run_leased(places, {})
            for copy in self._leaving:
                self._await(copy)
        except BaseException:
            self._room.device.wait()  # or memory would be freed under its copies
            raise

    def _run_leased(self, places: list[int], leases: Leases) -> None:
        originals = [self._lists[PARAMETERS][at] for at in places]
        parameters = [
            plain_at(each, leases[weight].address) if weight and leases else each
            for each, weight in zip(originals, (self._weights[at] for at in places), strict=True)
        ]
        versions = list(map(internals.version_of, parameters))
        while not self._run_part(parameters):
            self._fetch_ahead()
        for original, plain, version in zip(originals, parameters, versions, strict=True):
            if plain is not original and internals.version_of(plain) != version:
                torch.autograd.graph.increment_version(original)

    def _run_part(self, parameters: list[Tensor]) -> bool:
        """Returns whether it was their last."""
        part = self._fetched[0]
        for copy in part.copies:
            self._await(copy)
        gradients = () if self._writes_gradients else part.lists[GRADIENTS - 1]
        versions = {id(each): internals.version_of(each) for each in gradients}
        given = [[each.view(-1)[part.run] for each in parameters] if part.run else parameters]
        self._call(given + part.lists)
        for whole, entries in zip(self._lists[1:], part.lists, strict=True):
            for place, entry in zip(part.places, entries, strict=True):
                if whole[place] is None:  # as SGD's momentum is, until its first step
                    whole[place] = entry
        self._send_back(part, versions)
        return self._fetched.popleft().is_last
