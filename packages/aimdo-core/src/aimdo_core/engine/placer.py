"""Gives a model's dense segments their homes, and keeps the others' when one comes or goes."""

import weakref
from collections import Counter

from aimdo_core.base import background
from aimdo_core.base.sizes import round_down, round_up
from aimdo_core.device import sizing
from aimdo_core.device.device import Device, Recording, lock
from aimdo_core.device.registry import check_not_forked

from . import reuse
from .held_leases import HeldLeases
from .layout import Layout, favouring, in_order, lay_out
from .oversize import candidates, exceeds_limit, oversize_among
from .placement import Placement, home_bytes
from .ranking import Activity
from .segment import Segment
from .segments import Segments

# With this many new bytes for each that has a home, a whole new layout costs little more.
NEW_PER_KEPT = 8


class Placer:
    """A new segment gets its home only when one is needed, so that a run of changes is placed
    together. Guarded by the devices' lock."""

    def __init__(self, device: Device, segments: Segments, activity: Activity) -> None:
        self.device, self.segments, self.activity = device, segments, activity
        self.placement: Placement | None = None
        self.pointers = HeldLeases(device)
        # Captured graphs that read it. A new layout, or a new form, would outdate them.
        self.graphs = weakref.WeakSet[Recording]()
        self.unplaced = weakref.WeakKeyDictionary[Segment, None]()  # those with no slot, in order
        self.replan_due = False  # the ring may be larger or smaller than the segments now need
        self.review_due = True  # the layout may not suit the work that has been measured
        self.tables_left_out = weakref.WeakSet[Segment]()  # even if there is room
        self._past_totals: Counter[str] = Counter()  # of placements that are gone
        self._demand = sizing.Demand()
        self._largest = weakref.WeakKeyDictionary[Segment, None]()  # which may be oversize
        self._apart = not device.virtual_memory  # it is laid out for plain allocations

    def dense_segments(self) -> list[Segment]:
        return [segment for segment in self.segments.in_order() if not segment.cached]

    def has_only_renewable_graphs(self) -> bool:
        with lock:
            return all(graph.is_renewable for graph in self.graphs)

    def demand(self) -> sizing.Demand:
        if self.replan_due or not self.placement or self.placement.has_changed:
            whole = (each for each in self.dense_segments() if not each.is_embedding)
            sizes = [each.stored_bytes for each in whole if not exceeds_limit(each, self.device)]
            self._demand = sizing.demand_of(sizes)
        return self._demand

    def lacking_bytes(self) -> int:
        """Not those of oversize segments or of tables that are left out, for which nothing else
        should give way."""
        if not (placement := self.placement):
            return 0
        absent = [each for each in self.oversize() if each.work and each.slot]
        absent += [each for each in self.tables_left_out if each.slot and each.is_embedding]
        sizes = (round_up(each.resident_bytes, placement.page_bytes) for each in absent)
        return max(0, int(placement.residency().lacking_bytes) - sum(sizes))

    def lacks_room(self) -> bool:
        return bool(self.lacking_bytes())

    def oversize(self) -> list[Segment]:
        return [each for each in self._largest if each.is_oversize]

    def mark_oversize(self, room: int | None = None) -> bool:
        """Returns whether that has changed any, and so ended the placement. With no `room`, it
        looks for the largest anew."""
        if room is None:
            largest = candidates(self.dense_segments(), self.device)
            self._largest = weakref.WeakKeyDictionary(dict.fromkeys(largest))
        chosen = oversize_among(self._largest, self.device, room)
        if has_changed := any(each.is_oversize != (each in chosen) for each in self._largest):
            self.unplace()
            for segment in self._largest:
                segment.is_oversize = segment in chosen
        return has_changed

    def totals(self) -> Counter[str]:
        if not self.placement:
            return self._past_totals.copy()
        transfers = self.placement.transfers()
        return self._past_totals + Counter(
            uploaded_bytes=transfers.uploaded_bytes + self.placement.bypassed_bytes,
            evicted_bytes=self.placement.residency().evicted_bytes,
            stall_ns=transfers.stall_ns,
        )

    def working_placement(self) -> Placement | None:
        if self.placement and not self.placement.in_service:
            self.unplace()  # it was interrupted
        return self.placement

    def add(self, segment: Segment) -> None:
        self.replan_due, self.unplaced[segment] = True, None

    def unplace(self, *, keep_pointers: bool = False) -> None:
        with lock:
            if not keep_pointers:
                self.pointers.release_own()
            if not self.placement:
                return
            self.placement.close()
            for segment in self.segments:
                segment.slot = None
            self._past_totals, self.placement = self.totals(), None

    def place(self) -> None:
        """Gives every dense segment a slot."""
        background.catch_up()  # which vacates the homes of those that are gone
        with lock:
            placement = self.working_placement()
            if placement and not self._place_new(placement):
                self.unplace()
            if self.placement or not (segments := self.dense_segments()):
                self.unplaced.clear()
                return
            check_not_forked()
            self.device.replan(None if self.replan_due and self.activity.starts else self.demand)
            self.replan_due = False
            self.mark_oversize()
            if self.segments.any_unmeasured:
                self.review_due = True
                self.segments.learn_again()
            self.install(segments, self.lay_out(segments))

    def _place_new(self, placement: Placement) -> bool:
        """False if a new layout is better, or is the only way."""
        if new := [s for s in self.unplaced if s.in_model and not (s.slot or s.cached)]:
            if any(exceeds_limit(each, self.device) and not each.is_oversize for each in new):
                return False
            new_bytes = sum(segment.resident_bytes for segment in new)
            if new_bytes >= NEW_PER_KEPT * placement.stored_bytes or not placement.put(new):
                return False
            if max(segment.stored_bytes for segment in new) > self._demand.ordinary_bytes:
                self.device.replan(self.demand)
        return True

    def page_bytes(self, segments: list[Segment]) -> int:
        if self._apart:
            return self.device.granularity
        return self.device.page_bytes(sum(segment.resident_bytes for segment in segments))

    def lay_out(self, segments: list[Segment]) -> Layout:
        device = self.device
        sizes = [home_bytes(segment.source, device) for segment in segments]
        work = [segment.work for segment in segments]
        if self.segments.learning or not any(work):
            work = [0 if segment.is_embedding else segment.size for segment in segments]
        # One that was first used after the first pass is taken to be memory-bound.
        work = [cost or (s.heat and s.work_for(1)) for cost, s in zip(work, segments, strict=True)]
        last = [each.goes_last or each.is_oversize for each in segments]
        work = [0 if is_last else cost for cost, is_last in zip(work, last, strict=True)]
        tiers = reuse.tiers([segment.heat for segment in segments])
        # A derived weight that streams is computed again at every use.
        tiers = favouring([each.source.unpacks_into_home for each in segments], tiers, sizes, work)
        page_bytes, apart = self.page_bytes(segments), self._apart
        return lay_out(sizes, work, device.plan.ring_bytes, page_bytes, tiers, apart)

    def lay_out_in_order(self, segments: list[Segment]) -> Layout:
        sizes = [home_bytes(segment.source, self.device) for segment in segments]
        rest = (self.device.plan.ring_bytes, self.page_bytes(segments), self._apart)
        return in_order(range(len(segments)), sizes, *rest)

    def install(
        self, segments: list[Segment], layout: Layout, watermark: int | None = None
    ) -> None:
        """Needs there to be no placement."""
        watermark = self._first_watermark(layout.size) if watermark is None else watermark
        placement = Placement(self.device, segments, layout, self.page_bytes(segments))
        if placement.plain and not self._apart:  # addresses have run short
            placement.close()
            self._apart = True
            self.install(segments, self.lay_out(segments))
            return
        # Below every model in use, so that it displaces only those that are idle.
        placement.vbar.deprioritize()
        self.activity.demote_caches()
        self.activity.demote_idle_others()
        if watermark < layout.size:
            placement.vbar.set_watermark(round_down(max(watermark, 0), placement.page_bytes))
        self.placement = placement
        placement.open(segments)
        self.unplaced.clear()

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
