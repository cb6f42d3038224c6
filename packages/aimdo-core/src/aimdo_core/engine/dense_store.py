"""The store for segments that are read whole. Those with room stay, and the rest stream."""

from collections import Counter

from aimdo_core.backend.native import Access
from aimdo_core.base.sizes import round_up
from aimdo_core.device.sizing import Demand
from aimdo_core.device.torch_cache import CacheTrimmer
from aimdo_core.sources.source import Source

from . import oversize
from .calm import Calm
from .lease import Lease, UnplacedError
from .pass_timer import PassTimer
from .placement import Placement, home_bytes
from .placer import Placer
from .relayout import Relayout
from .repeats import Repeats
from .segment import Segment


class DenseStore:
    def __init__(self, placer: Placer, trimmer: CacheTrimmer) -> None:
        self._placer, self._device, self._trimmer = placer, placer.device, trimmer
        self._relayout, self._repeats = Relayout(placer), Repeats()
        self._timer, self._calm = PassTimer(placer.device), Calm(placer.device)
        self.is_timed = False  # even in passes that upload nothing
        placer.activity.add_store(self, is_cache=False)

    @property
    def pool(self) -> Placement | None:
        return self._placer.placement

    def lease(self, segment: Segment, access: Access) -> Lease | None:
        if not (slot := segment.slot):
            raise UnplacedError
        if segment.is_oversize and access in (Access.ANY, Access.ROWS):
            return oversize.lease(segment, slot, self._device)
        return slot.lease(access, self._device.current_stream())

    def remove(self, segment: Segment) -> None:
        placement, slot = self._placer.working_placement(), segment.slot
        if slot:  # first, since a slot that is collected loses what was written
            slot.bring_back()
        self._placer.add(segment)
        segment.slot = None
        if placement and slot:
            placement.drop(segment)

    def invalidate(self, segment: Segment, begin: int, end: int) -> None:
        if slot := segment.slot:
            self._device.library.call("weight_invalidate", slot.handle, begin, end)

    def change_source(self, segment: Segment, source: Source, *, is_blank: bool = False) -> bool:
        placement, slot = self._placer.working_placement(), segment.slot
        if not (placement and slot and placement.can_change_source(segment, source)):
            return False
        slot.bring_back()
        # If this is cut short, the slot is collected, and the segment gets another.
        self._placer.unplaced[segment], segment.slot = None, None
        placement.change_source(segment, source, is_blank=is_blank)
        slot.source = source
        segment.change_source(source)
        segment.slot = slot
        del self._placer.unplaced[segment]
        return True

    def demand(self) -> Demand:
        return self._placer.demand()._replace(least_ring_bytes=self._repeats.ring_bytes)

    def adapt_to_limits(self) -> None:
        placer = self._placer
        if self.pool and self.pool.page_bytes > placer.page_bytes(placer.dense_segments()):
            placer.unplace()
        elif self.pool:
            placer.mark_oversize()

    def resident_segments(self) -> set[Segment]:
        flags = self.pool.list_resident() if self.pool else None
        return {s for s in self._placer.segments if flags and s.slot and flags[s.index]}

    def figures(self) -> Counter[str]:
        figures = self._placer.totals()
        if placement := self.pool:
            figures["vram_bytes"] = placement.vbar.held_bytes()
            figures["resident_bytes"] = sum(each.size for each in self.resident_segments())
            figures["pinned_host_bytes"] = placement.transfers().pinned_host_bytes
        return figures

    def close_gaps(self, offsets: dict[Segment, int]) -> None:
        self._relayout.close_gaps(offsets)

    def prepare_for_capture(self) -> None:
        self._relayout.take_in_changes()
        if self.pool and self._placer.lacks_room():
            self._relayout.reconsider(self.pool)

    def give_up_tables(self) -> None:
        """A graph reads an embedding's few rows as well from RAM, and experts can use its room."""
        device, placement = self._device, self.pool
        placed = {each for each in self._placer.segments if each.slot}
        tables = {each for each in placed if each.is_embedding and not each.source.unpack}
        if placement and tables and device.can_lock_copy(sum(each.size for each in tables)):
            ends = (each.offset + home_bytes(each.source, device) for each in placed - tables)
            end = round_up(max(ends, default=0), placement.page_bytes)
            placement.vbar.set_watermark(min(end, placement.vbar.watermark()))
            self._placer.tables_left_out.update(tables)

    def begin_pass(self, input_size: int | None) -> None:
        placer, placement = self._placer, self._placer.placement
        changed = not placement or not placement.in_service or placement.has_changed
        if changed or placer.replan_due or placer.unplaced:
            self._relayout.take_in_changes()
        elif placement and not placement.is_short():
            if placement.has_filled_homes and not placer.activity.any_active_other_is_short():
                placement.has_filled_homes = False
                self._device.rest_ring()
            if not self.is_timed:
                return
        if placement and placement is self.pool and self._may_gain(placement):
            self._regrow(placement, input_size)
        if self.pool:
            first = bool(placer.activity.calls) and len(placer.activity.starts) == 1
            self._timer.begin_pass(self.pool, first=first)

    def _may_gain(self, placement: Placement) -> bool:
        """It has little to, if it lacks only an embedding table."""
        is_short = placement.is_short()
        return is_short and (placement.streams() or self._calm.is_due(placement.vbar))

    def _regrow(self, placement: Placement, input_size: int | None) -> None:
        device, activity = self._device, self._placer.activity
        self._trimmer.before_short_pass(placement.page_bytes, input_size)
        if input_size is not None:
            held = (device.plan.ring_bytes, placement.vbar.held_bytes())
            if self._repeats.reconsider(placement.transfers(), *held):
                device.replan()
        lacking = self._placer.lacking_bytes()
        if self._placer.tables_left_out and not lacking:
            return
        bonus = activity.demote_caches() if lacking else 0
        bonus += activity.demote_idle_others()
        ring_bytes = device.transfers().ring_bytes
        room = placement.vbar.held_bytes() + ring_bytes + device.spare_bytes() + bonus
        may_move = not (self._placer.graphs or self._placer.segments.learning)
        if may_move and self._placer.mark_oversize(room):
            self._placer.place()
            return
        spare = placement.vbar.lasting_spare_bytes() + bonus
        if 0 < lacking <= spare + ring_bytes and not activity.any_active_other_is_short():
            device.rest_ring()
            bonus += ring_bytes
        elif ring_bytes and 0 < device.plan.ring_bytes - ring_bytes <= spare:
            device.rest_ring()  # it was cut short, and comes back whole
            return
        placement.vbar.recover(bonus)
        if lacking and (self._placer.review_due or placement.streams()):
            self._relayout.reconsider(placement)

    def end_pass(self) -> None:
        self._timer.end_pass()
        if placement := self.pool:
            placement.settle()
