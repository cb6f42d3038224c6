"""Gives a model's segments their homes, and keeps the others' when one comes, goes or changes."""

import weakref
from collections import Counter

from aimdo_core.base import background
from aimdo_core.base.sizes import round_down
from aimdo_core.device import sizing
from aimdo_core.device.client import Holdings
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import check_not_forked
from aimdo_core.sources.source import Source

from . import reuse
from .held_leases import HeldLeases
from .layout import Layout, lay_out
from .placement import Placement, home_bytes
from .ranking import Activity
from .segment import Segment
from .segments import Roster

# With this many new bytes for each that has a home, a whole new layout costs little more.
NEW_PER_KEPT = 8


class Housing(Roster):
    """The second layer of a model. A new segment gets its home only when one is needed, so that
    a run of changes is placed together."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.pointers = HeldLeases(device)
        self.totals: Counter[str] = Counter()  # of placements that are gone
        # While it is placed: those that have no slot, in order.
        self._homeless: weakref.WeakKeyDictionary[Segment, None] = weakref.WeakKeyDictionary()
        self._demand = sizing.Demand()
        self._replan_due = False  # the ring may be larger or smaller than the segments now need
        self._apart = not device.virtual_memory  # it is laid out for plain allocations
        with lock:
            self.activity = Activity(device)

    @property
    def placement(self) -> Placement | None:
        return self.activity.placement

    # ---- As a device's client ----

    def demand(self) -> sizing.Demand:
        if self._replan_due or not self.placement or self.placement.has_changed:
            self._demand = super().demand()
        return self._demand

    def holdings(self) -> Holdings:
        segments = self.segments()
        return Holdings(
            weight_bytes=sum(segment.size for segment in segments),
            resident_bytes=sum(segment.size for segment in self.resident_segments()),
            saved_bytes=sum(segment.size - segment.stored_bytes for segment in segments),
        )

    def adapt_to_limits(self) -> None:
        self.pointers.release_own()
        placement = self.placement
        if placement and placement.page_bytes > self._page_bytes(self.housed_segments()):
            self.unplace()

    # ---- Figures ----

    def resident_segments(self) -> set[Segment]:
        with lock:
            flags = self.placement.list_resident() if self.placement else None
            return {each for each in self._segments if flags and each.slot and flags[each.index]}

    def count_bypass(self, size: int) -> None:
        with lock:
            self.totals["uploaded_bytes"] += size
            self.device.bypassed_bytes += size

    def running_totals(self) -> Counter[str]:
        with lock:
            if not self.placement:
                return self.totals.copy()
            transfers = self.placement.transfers()
            return self.totals + Counter(
                uploaded_bytes=transfers.uploaded_bytes,
                evicted_bytes=self.placement.residency().evicted_bytes,
                stall_ns=transfers.stall_ns,
            )

    # ---- One segment ----

    def add(self, segment: Segment) -> None:
        self.pointers.release_own()
        # Or replacing each weight in turn could outrun the freeing of the old ones.
        background.catch_up()
        with lock:
            self._replan_due = True
            self._homeless[segment] = None
            self._enrol(segment)

    def remove(self, segment: Segment) -> None:
        self.pointers.release_own()
        with lock:
            self._replan_due = True
            self._unhouse(segment)
            segment.offloaded = False
            self._segments.pop(segment, None)
            self._homeless.pop(segment, None)
            if not self._segments:
                self.unplace()

    def change_form(self, segment: Segment, source: Source) -> None:
        """For a source with the same true bytes. Needs the model's lock."""
        with lock:
            self.notice_writes(segment)
            placement, slot = self._working_placement(), segment.slot
            if not (placement and slot and placement.can_change_source(segment, source)):
                self._replan_due = True
                self._unhouse(segment)
                segment.change_source(source)
                return
            # If this is cut short, the slot is collected, and the segment gets another.
            self._homeless[segment], segment.slot = None, None
            placement.change_source(segment, source)
            slot.source = source
            segment.change_source(source)
            segment.slot = slot
            del self._homeless[segment]

    def invalidate(self, segment: Segment, begin: int = 0, end: int | None = None) -> None:
        """Those of its bytes on the host are about to change, or have changed. On return no upload
        reads them, and the next lease brings them anew. They are taken to account for any change
        of its source's version."""
        library = self.device.library
        with lock:
            version = segment.source.version()
            if slot := segment.slot:
                end = segment.size if end is None else end
                library.check(library.aimdo_weight_invalidate(slot.handle, begin, end))
            segment.seen_version = version

    def notice_writes(self, segment: Segment) -> None:
        """Those to tensors that share its source."""
        if segment.source.version() != segment.seen_version:
            self.invalidate(segment)

    def _unhouse(self, segment: Segment) -> None:
        placement, slot = self._working_placement(), segment.slot
        if segment.offloaded:
            self._homeless[segment] = None
        segment.slot = None
        if placement and slot:
            placement.drop(segment)

    # ---- All of them ----

    def unplace(self, *, keep_pointers: bool = False) -> None:
        with lock:
            if not keep_pointers:
                self.pointers.release_own()
            if not self.placement:
                return
            self.placement.close()
            for segment in self._segments:
                segment.slot = None
            self.totals, self.activity.placement = self.running_totals(), None

    def place(self) -> None:
        """Gives every segment a slot."""
        background.catch_up()  # which vacates the homes of those that are gone
        with lock:
            placement = self._working_placement()
            if placement and not self._house_newcomers(placement):
                self.unplace()
            if self.placement or not (segments := self.housed_segments()):
                self._homeless.clear()
                return
            check_not_forked()
            self.device.replan(None if self._replan_due and self.activity.starts else self)
            self._replan_due = False
            if self._unmeasured:
                self._learn_again()
            layout = self._lay_out(segments)
            self._install(segments, layout, self._first_watermark(layout.size))

    def _working_placement(self) -> Placement | None:
        if self.placement and not self.placement.in_service:
            self.unplace()  # it was interrupted
        return self.placement

    def _house_newcomers(self, placement: Placement) -> bool:
        """False if a new layout is better, or is the only way."""
        newcomers = [segment for segment in self._homeless if not (segment.slot or segment.cached)]
        if newcomers:
            sizes = [segment.stored_bytes for segment in newcomers]
            if sum(sizes) >= NEW_PER_KEPT * placement.stored_bytes or not placement.put(newcomers):
                return False
            if max(sizes) > self._demand.ordinary_bytes:
                self.device.replan(self)
        self._homeless.clear()
        return True

    def _page_bytes(self, segments: list[Segment]) -> int:
        if self._apart:
            return self.device.granularity
        return self.device.page_bytes(sum(segment.stored_bytes for segment in segments))

    def _lay_out(self, segments: list[Segment]) -> Layout:
        device = self.device
        sizes = [home_bytes(segment.source, device) for segment in segments]
        work = [segment.work for segment in segments]
        known = not self.learning and any(work)
        if not known:
            work = [0 if segment.is_embedding else segment.size for segment in segments]
        # One that was first used after the first pass is taken to be memory-bound.
        work = [cost or (s.heat and s.work_for(1)) for cost, s in zip(work, segments, strict=True)]
        tiers = reuse.tiers([segment.heat for segment in segments])
        page_bytes, apart = self._page_bytes(segments), self._apart
        return lay_out(sizes, work, device.plan.ring_bytes, page_bytes, tiers, apart)

    def _install(self, segments: list[Segment], layout: Layout, watermark: int) -> None:
        page_bytes = self._page_bytes(segments)
        placement = Placement(self.device, segments, layout, page_bytes)
        if placement.plain and not self._apart:  # addresses have run short
            placement.close()
            self._apart = True
            layout = self._lay_out(segments)
            self._install(segments, layout, self._first_watermark(layout.size))
            return
        # Below every model in use, so that it displaces only those that are idle.
        placement.vbar.deprioritize()
        self.activity.demote_caches()
        self.activity.demote_idle_others()
        if watermark < layout.size:
            placement.vbar.set_watermark(round_down(max(watermark, 0), page_bytes))
        self.activity.placement = placement
        placement.open(segments)
        self._homeless.clear()

    def _first_watermark(self, size: int) -> int:
        """Starting at the top would upload weights only to evict them for lower ones."""
        device = self.device
        if device.spare_bytes() < size:
            device.runtime.empty_cache()
        room = device.spare_bytes() + self.activity.demote_caches()
        room += self.activity.demote_idle_others()
        if room >= size:
            return size
        return int(room - max(0, device.plan.ring_bytes - device.transfers().ring_bytes))
