"""The device memory that a model's routed slices share. It gives way as any VBAR does.

Slices of one size share a pool, whatever layer they are in. The pools' slots are interleaved, so
that all shrink alike as pages go from the top.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from aimdo_core.base import background
from aimdo_core.base.errors import warn_once
from aimdo_core.base.sizes import round_down, round_up
from aimdo_core.device.device import Device
from aimdo_core.memory.native_vbar import NativeVbar
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .guessing import Guesses
from .meter import Meter
from .reference import Kernels
from .sending import Prefill
from .table import MOST_ENTRIES, MOST_SLICES, Entries, Table

Result = TypeVar("Result")

SLOT_ALIGNMENT = 512


class Stack(NamedTuple):
    """A weight that is read by slices."""

    slices: int
    slice_bytes: int
    row_bytes: int  # of a slice as it is stored


def _pools(stacks: Sequence[Stack]) -> list[list[int]]:
    """The indices of the stacks in each."""
    alike = defaultdict(list)
    for index, stack in enumerate(stacks):
        alike[stack.slices, stack.slice_bytes, stack.row_bytes == stack.slice_bytes].append(index)
    pools: list[list[int]] = []
    for (slices, *_), members in alike.items():
        count = -(-len(members) // (MOST_ENTRIES // slices))
        pools += [members[start::count] for start in range(count)]
    return pools


def _interleave(counts: Sequence[int], sizes: Sequence[int]) -> tuple[list[list[int]], int]:
    """The offsets of each pool's slots, and where the last one ends."""
    turns = (((at + 0.5) / n, pool) for pool, n in enumerate(counts) for at in range(n))
    offsets: list[list[int]] = [[] for _ in counts]
    end = 0
    for _, pool in sorted(turns):
        offsets[pool].append(end)
        end += round_up(sizes[pool], SLOT_ALIGNMENT)
    return offsets, end


class Cache:
    """Its stacks keep it alive. Its lock comes after the devices', and guards all that changes."""

    @in_plain_mode
    def __init__(self, device: Device, kernels: Kernels, stacks: Sequence[Stack]) -> None:
        self.device, self.kernels, self.lock = device, kernels, threading.RLock()
        pools = _pools(stacks)
        counts = [sum(stacks[index].slices for index in pool) for pool in pools]
        sizes = [max(stacks[index].row_bytes for index in pool) for pool in pools]
        offsets, size = _interleave(counts, sizes)
        self.page_bytes = device.page_bytes(size)
        self.size = round_up(size, self.page_bytes)
        self.stored_bytes = sum(each.slices * each.row_bytes for each in stacks)
        self.saved_bytes = (
            sum(each.slices * each.slice_bytes for each in stacks) - self.stored_bytes
        )
        self.vbar = NativeVbar(device, self.size, self.page_bytes, movable=True)
        self.vbar.make_brief()
        self._base: int = self.vbar.describe().address
        if not self._base:
            warn_once(
                "routed experts cannot be cached without the driver's virtual memory, so each is "
                "uploaded whenever it is used"
            )
        self.meter = meter = Meter(kernels.table_device)
        self.numbers = torch.arange(MOST_SLICES + 1, dtype=torch.int32, device=device.torch_device)
        self._tables = [
            Table(places, self._base, slot_bytes, meter.traffic)
            for places, slot_bytes in zip(offsets, sizes, strict=True)
        ]
        self._slice_bytes = [stacks[pool[0]].slice_bytes for pool in pools]
        entries = {
            index: Entries(table, at * stacks[index].slices, *stacks[index][::2])
            for table, pool in zip(self._tables, pools, strict=True)
            for at, index in enumerate(pool)
        }
        self.entries = [entries[index] for index in range(len(stacks))]
        self.in_service, self.prefill = True, Prefill()
        self.has_made_a_stack = False  # a temporary one, in this pass
        self.guesses = Guesses(device, kernels, self.entries)
        self.stale: set[Entries] = set()  # their slots may hold anything
        self._signatures: list[int] = []  # of the first page, of the first two, and so on
        self._known_pages: int | None = 0  # that the tables reckon with
        self._stream = device.current_stream()
        # Kernels may still be queued, on any stream.
        parts = (self._tables, self.numbers, self.guesses)
        background.after_collection(self, lambda: _wait_with(device, parts))

    # ---- Use ----

    def while_pinned(self, stream: int, work: Callable[[], Result]) -> Result:
        """`work` queues on that stream. It may allocate nothing, since this cannot give way."""
        with self.lock:
            try:
                self._pin(stream)
                result = work()
                # Not in a `finally`, where Ctrl-C could skip it.
                self._unpin(len(self._signatures) * self.page_bytes)
            except BaseException:
                self._unpin()
                raise
        return result

    def _pin(self, stream: int) -> None:
        if stream != self._stream:
            self.device.wait()
            self._stream = stream
        library, signatures = self.device.library, self._signatures
        while signatures:
            held_bytes = len(signatures) * self.page_bytes
            signature = library.aimdo_vbar_fault(self.vbar.handle, 0, held_bytes)
            if signature == signatures[-1]:
                break
            library.check(signature)
            self._unpin()
            kept = 0 if signature else self.vbar.watermark() // self.page_bytes
            del signatures[min(kept, len(signatures) - 1) :]
        if self.stale or self._known_pages != len(signatures):
            self._update_tables()

    def _unpin(self, size: int = 0) -> None:
        """Its first so many bytes, or else all."""
        library = self.device.library
        if status := library.aimdo_vbar_unpin_if_pinned(self.vbar.handle, 0, size or self.size):
            library.check(status)

    @in_plain_mode
    def _update_tables(self) -> None:
        self._known_pages = None
        for table in self._tables:
            table.use_slots_below(len(self._signatures) * self.page_bytes)
        for entries in list(self.stale):
            entries.forget()
            self.stale.discard(entries)
        self._known_pages = len(self._signatures)

    # ---- Size ----

    def is_short(self) -> bool:
        return self.vbar.held_bytes() < self.size

    def true_bytes(self) -> int:
        """Of the slices that it has room for."""
        held_bytes = self.vbar.held_bytes()
        pools = zip(self._tables, self._slice_bytes, strict=True)
        return sum(table.slots_below(held_bytes) * size for table, size in pools)

    def open(self, room: int) -> None:
        self.vbar.set_watermark(round_down(max(room, 0), self.page_bytes))
        self.while_pinned(self.device.current_stream(), self._take_pages)

    def close(self) -> None:
        """A thread that is about to use it still may."""
        self.in_service = False
        self.prefill.end()
        self.vbar.set_watermark(0)

    def regrow(self, bonus_bytes: int) -> None:
        """Before a pass. Takes what has stayed spare, and that much of what others hold."""
        watermark = self.vbar.watermark()
        if watermark < self.size:  # being refused is how a VBAR asks for more
            self.device.library.aimdo_vbar_fault(self.vbar.handle, watermark, self.size - watermark)
        self.vbar.recover(bonus_bytes)
        self.while_pinned(self.device.current_stream(), self._take_pages)

    def _take_pages(self) -> None:
        library, signatures, page_bytes = self.device.library, self._signatures, self.page_bytes
        while self._base and (offset := len(signatures) * page_bytes) < self.size:
            signature = library.call("vbar_fault", self.vbar.handle, offset, page_bytes)
            if not signature:
                break
            signatures.append(max([signature, *signatures[-1:]]))


def _wait_with(device: Device, kept: object) -> None:
    device.wait()
