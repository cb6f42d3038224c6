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
from aimdo_core.device.device import Device, Recording
from aimdo_core.device.workspaces import allocating
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.source import Source

from .cache import Cache, Stack
from .choosing import reads_locked_memory, why_not_locked
from .locked import Locked
from .locked_copy import LockedCopy, lock_source
from .locked_file import lock_file
from .reference import Kernels
from .sending import Prefetch, Sender
from .table import SLICE, SOURCE, Entries, Request

# As torch's allocator aligns: libraries choose their kernels by alignment.
ALIGNMENT = 512
# If an operator leaves out more of a weight, the next is not worth sending before it is asked for.
LEAST_SHARE_AHEAD = 7 / 8
ROOM_PER_WEIGHT_AHEAD = 4


class CacheBinding(NamedTuple):
    cache: Cache
    entries: Entries
    next_stack: weakref.ref[CachedStack] | None
    numbers: torch.Tensor  # of its slices


class Fetched:
    """It serves as a lease."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.address = storage, storage.data_ptr()

    def release(self) -> None:
        pass


class CachedStack:
    binding: CacheBinding

    def __init__(self, source: Source, slices: int) -> None:
        self.source = source
        self.stack = Stack(slices, source.size // slices, source.stored_bytes // slices)
        self.locked: Locked | None = None
        self.is_read_in_place = False  # by kernels that need it all at one address
        self.refused = False  # a page-locked copy
        # In this pass: whether an operator has read a few slices, and whether one has read most.
        self.read_sparsely = self.read_densely = False
        self.last_slice = slices  # that was read alone

    def lock(self, workers: Executor) -> tuple[Locked | None, Source]:
        """Slow. Gives the source that goes with the copy, so that RAM holds the bytes once."""
        cache, source = self.binding.cache, self.source
        if not reads_locked_memory(cache.kernels, workers):
            return None, source
        if not self.is_read_in_place and (
            in_file := lock_file(cache.kernels, source, self.stack.slices, workers)
        ):
            return in_file, source
        if not (locked := lock_source(cache.device, source, workers)):
            return None, source
        held = source.held_in(locked.host)
        if held.takes_ram:
            held.in_driver_memory = locked.is_drivers
        return locked, held

    def needs_another_lock(self, *, is_in_a_graph: bool) -> bool:
        if not (locked := self.locked) or type(locked) is LockedCopy:
            return False
        return (self.is_read_in_place and not is_in_a_graph) or not locked.may_be_read()

    def unlock(self) -> None:
        if self.locked:
            self.locked.in_service = False
        self.locked = None
        self.binding.cache.prefill.end()
        self.binding.cache.guesses.forget()

    def invalidate(self) -> None:
        """On return nothing reads its bytes on the host, and later reads bring them anew."""
        cache, entries, *_ = self.binding
        with cache.lock:
            cache.stale.add(entries)
            cache.prefill.end()
            cache.guesses.forget()
            cache.device.wait()

    # ---- Ways to read it ----

    def in_place(self) -> LockedCopy | None:
        """For a kernel that reads a few of its slices where they lie."""
        self.is_read_in_place = not self.source.unpack
        if self.source.unpack or not isinstance(locked := self.locked, LockedCopy):
            return None
        device = self.binding.cache.device
        if device.recording and device.captures_this_stream():
            device.recording.note_experts(None, locked, 0)
        return locked

    def fetch_listed(self, slices: torch.Tensor, target: int) -> None:
        """One after another. They are a request's values."""
        stored = self._allocate(slices.numel()) if self.source.unpack else None
        self._fetch(self.binding, Request(slices, False), stored, target)

    def fetch_one(self, index: int) -> torch.UntypedStorage:
        storage = self._allocate(1, index * self.stack.slice_bytes)
        self.fetch_listed(self.binding.cache.numbers[index : index + 1], storage.data_ptr())
        return storage

    def fetch_groups(self, ends: torch.Tensor, *, dense: bool) -> torch.UntypedStorage:
        """Room for all of it, with the slices whose groups are not empty in their places."""
        binding, slices = self.binding, self.stack.slices
        self.read_densely |= dense
        binding.cache.has_made_a_stack = True
        is_prefill = dense and not binding.cache.device.is_capturing()
        prefetch, coming = self._look_ahead(binding) if is_prefill else (None, None)
        rows = prefetch.rows if prefetch else self._allocate_rows()
        storage = self._allocate(slices, 0) if self.source.unpack else rows
        stored = rows if self.source.unpack else None
        prefetches = _Prefetches(prefetch, coming) if is_prefill else None
        self._fetch(binding, Request(ends, True), stored, storage.data_ptr(), prefetches)
        return storage

    def fetch_whole(self) -> Fetched:
        ends = self.binding.cache.numbers[1 : self.stack.slices + 1]
        return Fetched(self.fetch_groups(ends, dense=True))

    # ---- Memory ----

    def _allocate(self, count: int, origin: int | None = None) -> torch.UntypedStorage:
        """For true bytes, aligned as those from `origin` on would be. Or else for stored ones."""
        device, size, skew = self.binding.cache.device, self.stack.row_bytes, 0
        if origin is not None:
            size = self.stack.slice_bytes
            skew = (device.runtime.skew_for(self.source.misalignment) + origin) % ALIGNMENT
        # A tensor, since torch then lets go of the GIL, and a thread with a pin can give way.
        memory = torch.empty(skew + count * size, dtype=torch.uint8, device=device.torch_device)
        storage = memory.untyped_storage()
        return storage[skew:] if skew else storage

    def _allocate_rows(self) -> torch.UntypedStorage:
        return self._allocate(self.stack.slices, None if self.source.unpack else 0)

    def _look_ahead(
        self, binding: CacheBinding
    ) -> tuple[Prefetch | None, tuple[CachedStack, Prefetch] | None]:
        """What has been sent of this weight, and room for the next if the prefill is in order."""
        cache, prefill = binding.cache, binding.cache.prefill
        next_stack = binding.next_stack() if binding.next_stack else None
        following = next_stack.binding if next_stack else None
        with cache.lock:
            prefetch, in_order = prefill.prefetch, prefill.expected is binding.entries
            prefill.prefetch, prefill.expected = None, following and following.entries
        if not (in_order and prefetch and prefetch.stream == cache.device.current_stream()):
            prefetch = None
        if not (in_order and next_stack and following):
            return prefetch, None
        if following.cache is not cache or not _has_room_to_spare(cache, next_stack.source):
            return prefetch, None
        return prefetch, (
            next_stack,
            Prefetch(cache.device, following.entries, next_stack._allocate_rows()),
        )

    # ---- Fetching ----

    def _fetch(
        self,
        binding: CacheBinding,
        request: Request,
        stored: torch.UntypedStorage | None,
        target: int,
        prefetches: _Prefetches | None = None,
    ) -> None:
        cache, entries, locked, source = binding.cache, binding.entries, self.locked, self.source
        device, kernels = cache.device, cache.kernels
        stream, rows = device.current_stream(), target if stored is None else stored.data_ptr()
        count, is_captured = request.values.numel(), device.captures_this_stream()
        locked = locked if locked and locked.may_be_read() else None
        host = locked.address if locked and kernels.read_host_memory and not prefetches else 0
        guesses, is_derived = cache.guesses, bool(source.unpack)
        may_guess = host and not request.grouped and (is_captured or guesses.pay)

        def launch() -> bool:
            """False if a writer may have overtaken it."""
            if not is_captured:
                cache.stale.add(entries)  # until its new slots are filled
            kernels.plan(entries, request, host, rows, stream)
            if not host:
                self._send_misses(binding, count, rows, prefetches)
            spare = guesses.arrive(stream, is_captured, entries)
            requests = guesses.requests[entries] if may_guess else None
            kernels.gather(entries, count, rows, stream, requests, spare)
            if not is_captured:
                if host and locked and not locked.may_be_read(queued=True):
                    return False
                cache.stale.discard(entries)
            if may_guess:
                _guess_after(binding, count, stream, is_captured)
            if type(source) is PackedSource:  # isinstance is slow for an abstract class
                kernels.unpack(entries.table, request, source.packed.shape, rows, target, stream)
            elif is_derived and isinstance(source, Derived):
                source.unpack(rows, target, stream, count * self.stack.slice_bytes)
            return True

        if is_captured:  # the graph's launches pin it
            _recording_for(cache, locked).note_experts(cache, locked, stream)
            launch()
        elif not cache.while_pinned(stream, launch):
            self._fetch(binding, request, stored, target)

    def _send_misses(
        self, binding: CacheBinding, count: int, rows: int, prefetches: _Prefetches | None
    ) -> None:
        cache, entries, *_ = binding
        steps, size = entries.table.steps[:count].tolist(), entries.row_bytes
        prefetch, coming = prefetches or (None, None)
        moves = {s[SLICE]: row for row, s in enumerate(steps) if s[SOURCE] == rows + row * size}
        nearly_all = sum(bool(step[SOURCE]) for step in steps) >= LEAST_SHARE_AHEAD * count
        # Now, while the device is idle, so that the next weight follows this one with no gap.
        absent = coming[1].entries.absent() if coming and nearly_all else []
        if prefetch:
            prefetch.arrive()
            cache.meter.wasted_bytes += size * len(prefetch.sent - moves.keys())
            moves = {index: row for index, row in moves.items() if index not in prefetch.sent}
        Sender(cache.device, self.source, self.locked).send(moves.items(), size, rows)
        if coming:
            next_stack, next_prefetch = coming
            next_prefetch.send(Sender(cache.device, next_stack.source, next_stack.locked), absent)
            cache.prefill.prefetch = (
                next_prefetch if cache.prefill.expected is next_prefetch.entries else None
            )


def bind_to_new_cache(stacks: Sequence[CachedStack], device: Device, kernels: Kernels) -> Cache:
    """In a new cache. They are taken to be read in that order."""
    cache = Cache(device, kernels, [cached.stack for cached in stacks])
    next_stacks = [*map(weakref.ref, stacks[1:]), None]
    for cached, entries, next_stack in zip(stacks, cache.entries, next_stacks, strict=True):
        cached.binding = CacheBinding(cache, entries, next_stack, cache.numbers[: entries.slices])
    return cache


class _Prefetches(NamedTuple):
    """This weight's, and the next one's."""

    prefetch: Prefetch | None
    coming: tuple[CachedStack, Prefetch] | None


def _guess_after(binding: CacheBinding, count: int, stream: int, is_captured: bool) -> None:
    cache, next_stack = binding.cache, binding.next_stack and binding.next_stack()
    locked = next_stack and next_stack.locked
    if next_stack and locked and locked.may_be_read() and next_stack.binding.cache is cache:
        if is_captured:
            _recording_for(cache, locked).note_experts(cache, locked, stream)
        following = next_stack.binding.entries
        cache.guesses.send(binding.entries, following, count, locked.address, stream, is_captured)


def _has_room_to_spare(cache: Cache, source: Source) -> bool:
    """So that looking ahead can never be what leaves an operator without memory."""
    room = cache.vbar.held_bytes() + cache.device.spare_bytes()
    return room >= ROOM_PER_WEIGHT_AHEAD * source.size and not allocating.in_graph_pool


def _recording_for(cache: Cache, locked: Locked | None) -> Recording:
    if not cache.device.recording:
        raise CaptureError("routed experts can be captured only by torch.cuda.CUDAGraph")
    if not cache.kernels.can_be_captured:
        raise CaptureError("a graph cannot hold routed experts without their Triton kernels")
    if not locked:
        why = why_not_locked(cache.kernels)
        raise CaptureError(f"a graph reads routed experts only from page-locked RAM: {why}")
    return cache.device.recording
