"""Brings the slices that an operator reads of one weight to memory of that operator's own.

So torch's kernels run as they would on the whole weight, and the cache is pinned only for a copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import torch

from aimdo_core.base.errors import CaptureError
from aimdo_core.device.device import Device
from aimdo_core.device.workspaces import allocating
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.ram import Ram
from aimdo_core.sources.source import Source

from .cache import Cache, Stack
from .mapping import HostMapping, map_source
from .reference import Kernels
from .sending import Ahead, Sender
from .table import SLICE, SOURCE, Entries, Request

# As torch's allocator aligns: libraries choose their kernels by alignment.
ALIGNMENT = 512
# If an operator leaves out more of a weight, the next is not worth sending before it is asked for.
LEAST_SHARE_AHEAD = 7 / 8
ROOM_PER_WEIGHT_AHEAD = 4


class Seat(NamedTuple):
    cache: Cache
    entries: Entries
    successor: weakref.ref[Route] | None


class Fetched:
    """It serves as a lease."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.address = storage, storage.data_ptr()

    def release(self) -> None:
        pass


class Route:
    seat: Seat

    def __init__(self, source: Source, slices: int) -> None:
        self.source = source
        self.stack = Stack(slices, source.size // slices, source.stored_bytes // slices)
        self.mapping: HostMapping | None = None
        self.refused = False  # a mapping
        # In this pass: whether an operator has read a few slices, and whether one has read most.
        self.read_narrowly = self.read_broadly = False
        self.last_slice = slices  # that was read alone

    def map(self, workers: Executor) -> tuple[HostMapping | None, Source]:
        """Slow. Gives the source that goes with the mapping, so that RAM holds the bytes once."""
        source = self.source
        mapping = map_source(self.seat.cache.device, source, workers)
        if mapping and isinstance(source, Ram):
            return mapping, Ram(mapping.host, misalignment=source.misalignment)
        return mapping, source

    def unmap(self) -> None:
        if self.mapping:
            self.mapping.in_service = False
        self.mapping = None
        self.seat.cache.sweep.end()

    def invalidate(self) -> None:
        """On return nothing reads its bytes on the host, and later reads bring them anew."""
        cache, entries, _ = self.seat
        with cache.lock:
            cache.stale.add(entries)
            cache.sweep.end()
            cache.device.wait()

    # ---- Ways to read it ----

    def fetch_listed(self, slices: torch.Tensor, target: int) -> None:
        """Those, which are int32 and in range, one after another."""
        stored = self._allocate(len(slices)) if self.source.widen else None
        self._fetch(self.seat, Request(slices, False), stored, target)

    def fetch_one(self, index: int) -> Fetched:
        storage = self._allocate(1, index * self.stack.slice_bytes)
        self.fetch_listed(self.seat.cache.numbers[index : index + 1], storage.data_ptr())
        return Fetched(storage)

    def fetch_groups(self, ends: torch.Tensor, *, broad: bool) -> Fetched:
        """Room for all of it, with the slices whose groups are not empty in their places."""
        seat, slices = self.seat, self.stack.slices
        self.read_broadly |= broad
        sweeps = broad and not seat.cache.device.is_capturing()
        ahead, coming = self._look_ahead(seat) if sweeps else (None, None)
        rows = ahead.rows if ahead else self._allocate_rows()
        storage = self._allocate(slices, 0) if self.source.widen else rows
        stored = rows if self.source.widen else None
        turn = _Turn(ahead, coming) if sweeps else None
        self._fetch(seat, Request(ends, True), stored, storage.data_ptr(), turn)
        return Fetched(storage)

    def fetch_whole(self) -> Fetched:
        return self.fetch_groups(self.seat.cache.numbers[1 : self.stack.slices + 1], broad=True)

    # ---- Memory ----

    def _allocate(self, count: int, origin: int | None = None) -> torch.UntypedStorage:
        """For true bytes, aligned as those from `origin` on would be. Or else for stored ones."""
        device, size, skew = self.seat.cache.device, self.stack.row_bytes, 0
        if origin is not None:
            size = self.stack.slice_bytes
            skew = (device.runtime.skew_for(self.source.misalignment) + origin) % ALIGNMENT
        # A tensor, since torch then lets go of the GIL, and a thread with a pin can give way.
        memory = torch.empty(skew + count * size, dtype=torch.uint8, device=device.torch_device)
        storage = memory.untyped_storage()
        return storage[skew:] if skew else storage

    def _allocate_rows(self) -> torch.UntypedStorage:
        return self._allocate(self.stack.slices, None if self.source.widen else 0)

    def _look_ahead(self, seat: Seat) -> tuple[Ahead | None, tuple[Route, Ahead] | None]:
        """What has been sent of this weight, and room for the next if the sweep is in order."""
        cache, sweep = seat.cache, seat.cache.sweep
        successor = seat.successor() if seat.successor else None
        following = successor.seat if successor else None
        with cache.lock:
            ahead, in_order = sweep.ahead, sweep.expected is seat.entries
            sweep.ahead, sweep.expected = None, following and following.entries
        if not (in_order and ahead and ahead.stream == cache.device.current_stream()):
            ahead = None
        if not (in_order and successor and successor.mapping and following):
            return ahead, None
        if following.cache is not cache or not _has_room_to_spare(cache, successor.source):
            return ahead, None
        return ahead, (
            successor,
            Ahead(cache.device, following.entries, successor._allocate_rows()),
        )

    # ---- Fetching ----

    def _fetch(
        self,
        seat: Seat,
        request: Request,
        stored: torch.UntypedStorage | None,
        target: int,
        turn: _Turn | None = None,
    ) -> None:
        cache, entries, mapping, source = seat.cache, seat.entries, self.mapping, self.source
        device, kernels = cache.device, cache.kernels
        stream, rows = device.current_stream(), target if stored is None else stored.data_ptr()
        host = mapping.address if mapping and kernels.read_host_memory and not turn else 0

        def launch() -> None:
            kernels.plan(entries, request, host, rows, stream)
            if not host:
                self._send_misses(seat, len(request.values), rows, turn)
            kernels.gather(entries, len(request.values), rows, stream)
            if isinstance(source, PackedSource):
                kernels.widen(entries.table, request, source.packed.shape, rows, target, stream)

        def launch_now() -> None:
            cache.stale.add(entries)  # until its new slots are filled
            launch()
            cache.stale.discard(entries)

        if device.captures_this_stream():  # the graph's launches pin it
            _check_capture(cache, mapping)
            device.recording.experts.note(cache, mapping, stream)
            launch()
        else:
            cache.while_pinned(stream, launch_now)

    def _send_misses(self, seat: Seat, count: int, rows: int, turn: _Turn | None) -> None:
        cache, entries, _ = seat
        steps, size = entries.table.steps[:count].tolist(), entries.row_bytes
        ahead, coming = turn or (None, None)
        moves = {s[SLICE]: row for row, s in enumerate(steps) if s[SOURCE] == rows + row * size}
        nearly_all = sum(bool(step[SOURCE]) for step in steps) >= LEAST_SHARE_AHEAD * count
        # Now, while the device is idle, so that the next weight follows this one with no gap.
        absent = coming[1].entries.absent() if coming and nearly_all else []
        if ahead:
            ahead.arrive()
            cache.meter.wasted_bytes += size * len(ahead.sent - moves.keys())
            moves = {index: row for index, row in moves.items() if index not in ahead.sent}
        Sender(cache.device, self.source, self.mapping).send(moves.items(), size, rows)
        if coming:
            successor, next_ahead = coming
            next_ahead.send(Sender(cache.device, successor.source, successor.mapping), absent)
            cache.sweep.ahead = next_ahead if cache.sweep.expected is next_ahead.entries else None


def seat_together(routes: Sequence[Route], device: Device, kernels: Kernels) -> Cache:
    """In a new cache. They are taken to be read in that order."""
    cache = Cache(device, kernels, [route.stack for route in routes])
    successors = [*map(weakref.ref, routes[1:]), None]
    for route, entries, successor in zip(routes, cache.entries, successors, strict=True):
        route.seat = Seat(cache, entries, successor)
    return cache


class _Turn(NamedTuple):
    """A weight's, in a sweep."""

    ahead: Ahead | None
    coming: tuple[Route, Ahead] | None


def _has_room_to_spare(cache: Cache, source: Source) -> bool:
    """So that looking ahead can never be what leaves an operator without memory."""
    room = cache.held_bytes() + cache.device.spare_bytes()
    return room >= ROOM_PER_WEIGHT_AHEAD * source.size and not allocating.in_graph_pool


def _check_capture(cache: Cache, mapping: HostMapping | None) -> None:
    if not cache.device.recording:
        raise CaptureError("routed experts can be captured only by torch.cuda.CUDAGraph")
    if not cache.kernels.can_be_captured:
        raise CaptureError("a graph cannot hold routed experts without their Triton kernels")
    if not mapping:
        raise CaptureError(
            "a graph reads routed experts only from page-locked RAM: raise pinned_limit"
        )
