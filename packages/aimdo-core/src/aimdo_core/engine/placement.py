"""A model's layout as the native core knows it: one VBAR, and one table of segments.

Segments come and go while it is in service. A new page size means a new placement, and the old
one lasts as long as some thread holds a lease on it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from aimdo_core.backend.native import Pass, TransferInfo, VbarInfo, WeightSpec
from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError
from aimdo_core.base.sizes import round_up
from aimdo_core.device.device import Device, lock
from aimdo_core.memory.native_vbar import NativeVbar
from aimdo_core.sources.source import Source

from .holes import Holes, home_at
from .layout import Layout
from .lease import DerivingSlot, Slot, UnpackingSlot
from .segment import Segment

# Addresses cost nothing. With as many to spare as are used, a model outgrows them only when a new
# layout costs no more than the growth did.
LEAST_SPARE_PAGES = 32
# Freeing pages waits for the device, so a run of drops does it only this many times for the model.
TRIMS_PER_MODEL = 8

_untrimmed: weakref.WeakSet[Placement] = weakref.WeakSet()


def skew_at_home(source: Source, device: Device) -> int:
    """Kernels read a home directly, unless it is unpacked first."""
    return 0 if source.unpack else device.runtime.skew_for(source.misalignment)


def home_bytes(source: Source, device: Device) -> int:
    return source.resident_bytes + skew_at_home(source, device)


@dataclass(eq=False)
class _Entry:
    """What must outlast a segment, until the native table has let go of it."""

    index: int
    name: str
    home: range  # empty once it has been vacated
    sources: list[Source]  # which uploads may be reading


class Placement:
    """Needs the lock to change. A change that is cut short leaves it out of service."""

    def __init__(
        self, device: Device, segments: Sequence[Segment], layout: Layout, page_bytes: int
    ) -> None:
        self._device = device
        self._library = library = device.library
        self.size = layout.size  # to the end of the last home
        self.capacity = round_up(
            layout.size + max(layout.size, LEAST_SPARE_PAGES * page_bytes), page_bytes
        )
        self.page_bytes = page_bytes
        self.in_service = False  # from when every segment knows of it, until it begins to close
        self.stored_bytes: int = sum(segment.resident_bytes for segment in segments)
        self.saved_bytes: int = sum(segment.size for segment in segments) - self.stored_bytes
        self.has_changed, self.changed_bytes = False, 0  # its model resets these
        self.dropped_bytes = self.bypassed_bytes = 0
        self.has_filled_homes = False  # through the ring, which a model that fits then gives back
        entries: list[_Entry] = []
        self._entries = entries
        self._vacant: dict[int, None] = {}  # indices that no slot refers to
        self._last_homes: dict[str, tuple[int, int]] = {}  # index and offset, of dropped names
        self._untrimmed_bytes, self._trimmed_at = 0, float("-inf")
        specs = (WeightSpec * len(segments))()
        for index, (segment, offset) in enumerate(zip(segments, layout.offsets, strict=True)):
            entries.append(self._entry_for(segment, index, offset))
            specs[index] = self._spec_for(segment, segment.source, offset)

        self.vbar = vbar = NativeVbar(device, self.capacity, page_bytes, movable=True)
        self._address: int = vbar.describe().address
        self.plain = not self._address  # its pages are plain allocations
        table = ctypes.c_void_p()

        def destroy() -> None:
            if table:
                library.call("weights_destroy", table)
                table.value = None
            _forget_sources(entries)
            vbar.destroy()

        background.after_collection(self, destroy)  # first, so that an interrupt cannot lose it
        library.call("weights_create", vbar.handle, specs, len(specs), ctypes.byref(table))
        self._table = table.value or 0
        self._holes = self._find_holes()

    def open(self, segments: Sequence[Segment]) -> None:
        """Gives the segments that it was made for their slots."""
        for segment, entry in zip(segments, self._entries, strict=True):
            self._give_slot(segment, entry)
        self.in_service = True

    def _entry_for(self, segment: Segment, index: int, offset: int) -> _Entry:
        home = home_at(offset, home_bytes(segment.source, self._device))
        return _Entry(index, segment.name, home, [segment.source])

    def _spec_for(self, segment: Segment, source: Source, offset: int) -> WeightSpec:
        location, is_read_in_ram = source.locate(), segment.is_embedding or segment.is_oversize
        return WeightSpec(
            source=location.start,
            file=location.file,
            size=source.stored_bytes,
            offset=offset + skew_at_home(source, self._device),
            page_locked=location.page_locked,
            used_before=segment.work > 0,
            embedding=is_read_in_ram,
            on_demand=is_read_in_ram
            or segment.goes_last
            or bool(segment.slices and not segment.work),
            derived_bytes=source.size if source.unpacks_into_home else 0,
            writable=location.writable,
        )

    def _find_holes(self) -> Holes:
        homes = [entry.home for entry in self._entries if entry.home]
        return Holes(homes, self.capacity, self.page_bytes, self.plain)

    def _handle_at(self, index: int) -> int:
        return int(self._library.aimdo_weights_at(self._table, index))

    def _give_slot(self, segment: Segment, entry: _Entry) -> None:
        kind = UnpackingSlot if segment.source.unpack else Slot
        kind = DerivingSlot if segment.source.unpacks_into_home else kind
        home = self._address + entry.home.start + skew_at_home(segment.source, self._device)
        slot = kind(self._device, self._handle_at(entry.index), home, segment.source, self)
        background.after_collection(slot, functools.partial(_recycle, weakref.ref(self), entry))
        segment.index, segment.offset, segment.slot = entry.index, entry.home.start, slot

    # ---- Changes ----

    def put(self, segments: Sequence[Segment]) -> bool:
        """False if one finds no home. A namesake of a dropped one gets its home, if that will do,
        and so its share of the streaming and its turn in the forecast."""
        self.in_service, short = False, self.is_short()
        for segment in sorted(segments, key=lambda each: each.name not in self._last_homes):
            index, wanted = self._last_homes.pop(segment.name, (-1, None))
            size = home_bytes(segment.source, self._device)
            is_last = segment.is_embedding or segment.is_oversize or segment.goes_last
            offset = self._holes.find(size, wanted, last=short and is_last)
            if index not in self._vacant:
                index = next(reversed(self._vacant), len(self._entries))
            if offset is None or not self._put_at(segment, index, offset):
                return False
        self.in_service = True
        if self.plain:
            self.trim()  # before they are uploaded, since it may free the allocations under them
        return True

    def _put_at(self, segment: Segment, index: int, offset: int) -> bool:
        entry = self._entry_for(segment, index, offset)
        self._entries[index : index + 1] = [entry]
        self._vacant.pop(index, None)
        spec = self._spec_for(segment, segment.source, offset)
        done = self._library.call("weights_put", self._table, index, ctypes.byref(spec))
        if done:
            self._holes.take(entry.home)
            self._count(segment.source, 1)
            self._give_slot(segment, entry)
        return bool(done)

    def _count(self, source: Source, sign: int) -> None:
        self.stored_bytes += sign * source.resident_bytes
        self.saved_bytes += sign * (source.size - source.resident_bytes)
        self.changed_bytes += source.resident_bytes
        self.size, self.has_changed = self._holes.end_of_homes, True

    def can_change_source(self, segment: Segment, source: Source) -> bool:
        """Whether its home would hold the same bytes."""
        old, device = segment.source, self._device
        plain = not (old.unpack or source.unpack)
        return plain and skew_at_home(old, device) == skew_at_home(source, device)

    def change_source(self, segment: Segment, source: Source, *, is_blank: bool) -> None:
        sources = self._entries[segment.index].sources
        sources.append(source)
        spec, handle = (
            self._spec_for(segment, source, segment.offset),
            self._handle_at(segment.index),
        )
        change = "weight_change_to_blank" if is_blank else "weight_change_source"
        self._library.call(change, handle, ctypes.byref(spec))
        del sources[:-1]

    def drop(self, segment: Segment) -> None:
        """Its leases stay valid."""
        self._vacate(self._entries[segment.index])

    def _vacate(self, entry: _Entry) -> bool:
        """False while it is leased."""
        if not entry.home:
            return True
        vacant = self._library.call("weight_drop", self._handle_at(entry.index))
        if vacant:
            self.in_service = False
            self._holes.give_back(entry.home)
            self._count(entry.sources[-1], -1)
            if len(self._last_homes) >= len(self._entries):
                del self._last_homes[next(iter(self._last_homes))]
            self._last_homes[entry.name] = (entry.index, entry.home.start)
            self._untrimmed_bytes += len(entry.home)
            self.dropped_bytes += len(entry.home)
            entry.home, entry.sources = range(0), []
            _watch_untrimmed()
            _untrimmed.add(self)
            self.in_service = True
        return bool(vacant)

    def recycle(self, entry: _Entry) -> None:
        """Its slot is gone, so no thread can come with its handle any more."""
        with lock:
            if not self.in_service:
                return
            if entry.home:
                self._library.aimdo_weight_discard(self._handle_at(entry.index))
            if not self._vacate(entry):
                raise AimdoError("an interrupted lease has yet to be abandoned")
            self._vacant[entry.index] = None
        rested = time.monotonic() - self._trimmed_at > background.POLL_SECONDS
        if rested or self._untrimmed_bytes * TRIMS_PER_MODEL >= self.capacity / 2:
            with contextlib.suppress(AimdoError):  # as during a graph capture: the poll will do it
                self.trim()

    def trim(self) -> None:
        """Frees the pages that drops have left empty. Waits for the device, but not in the lock."""
        with lock:
            if self not in _untrimmed:
                return
            _untrimmed.discard(self)
            self._untrimmed_bytes, self._trimmed_at = 0, time.monotonic()
        done = self._library.aimdo_weights_trim(self._table)
        if done <= 0:
            with lock:
                _untrimmed.add(self)
        self._library.check(done)

    def move(self, segments: Sequence[Segment], layout: Layout) -> bool:
        """Keeps pages and page locks, as a new placement would not. False if any is leased."""
        staying = {segment.index for segment in segments}
        if not all(self._vacate(entry) for entry in self._entries if entry.index not in staying):
            return False
        homes = (ctypes.c_uint64 * len(self._entries))()
        for segment, offset in zip(segments, layout.offsets, strict=True):
            homes[segment.index] = offset + skew_at_home(segment.source, self._device)
        self.in_service = False
        moved = self._library.call("weights_move", self._table, homes)
        if moved:
            for segment, offset in zip(segments, layout.offsets, strict=True):
                entry = self._entries[segment.index]
                segment.offset, entry.home = offset, home_at(offset, len(entry.home))
            self.size, self._holes = layout.size, self._find_holes()
            self._last_homes.clear()
            _watch_untrimmed()
            _untrimmed.add(self)
        self.in_service = True
        return bool(moved)

    # ---- Figures ----

    def count_bypass(self, size: int) -> None:
        with lock:
            self.bypassed_bytes += size
            self._device.bypassed_bytes += size

    def residency(self) -> VbarInfo:
        return self.vbar.describe()

    def transfers(self) -> TransferInfo:
        return self._device.transfers(self._table)

    def resident_bytes(self) -> int:
        """Of whole weights, where its VBAR counts pages."""
        return int(self._library.aimdo_weights_list_resident(self._table, None))

    def list_resident(self) -> list[int]:
        """1 or 0, by the index of each segment."""
        flags = (ctypes.c_uint8 * len(self._entries))()
        self._library.aimdo_weights_list_resident(self._table, flags)
        return list(flags)

    def begin_timing(self) -> None:
        self._library.aimdo_weights_begin_pass(self._table, self._device.current_stream())

    def end_timing(self) -> None:
        self._library.aimdo_weights_end_pass(self._table, self._device.current_stream())

    def last_pass(self) -> Pass:
        return self._library.describe(Pass, "weights_describe_pass", self._table)

    def is_short(self) -> bool:
        return self.vbar.watermark() < self.size

    def streams(self) -> bool:
        """One that is short may lack only what no pass uploads, such as an embedding table."""
        return self.is_short() and bool(self.last_pass().uploaded_bytes)

    def preload(self, end: int) -> bool:
        """Needs no lock. Returns whether to call it again."""
        return bool(self._library.aimdo_weights_preload(self._table, end))

    def bring_back(self) -> None:
        """All that has been written at home."""
        self._library.call("weights_bring_back", self._table)

    def settle(self) -> None:
        self._library.call("weights_settle", self._table)

    def close(self) -> None:
        self.in_service = False
        self._library.call("weights_close", self._table)
        _forget_sources(self._entries)


def _forget_sources(entries: list[_Entry]) -> None:
    for entry in entries:
        entry.sources = []


def _recycle(owner: weakref.ref[Placement], entry: _Entry) -> None:
    if placement := owner():
        placement.recycle(entry)


def _trim_all() -> bool:
    if _untrimmed and lock.acquire(blocking=False):
        placements = list(_untrimmed)
        lock.release()
        for placement in placements:
            placement.trim()
    return False


@functools.cache
def _watch_untrimmed() -> None:
    background.watch(_trim_all, lambda: None)
