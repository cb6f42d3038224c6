"""Lays a placed model out again, when that is worth uploading what is resident."""

from aimdo_core.base.sizes import round_up

from . import reuse
from .layout import Layout, pages_touched, unevenness
from .placement import Placement
from .placer import Placer
from .segment import Segment

# A changed model is looked at once it has been left alone for this many passes, or once so much
# has changed that a new layout costs no more than twice as much.
QUIET_PASSES = 2
MODEL_PER_CHANGE = 2
# Where that would read the disk again, it waits until the model has run this long.
PASSES_BEFORE_READING_AGAIN = 16
# Holes may keep out this share of what could stay.
HELD_PER_WASTE = 16
# In a model that fits they only take room, so they may add this share to it.
HARMLESS_WASTE = 1 / 3
# Against only streaming a weight: on an H200, adding a LoRA to it takes 0.4 x as long again.
DERIVED_COST = 1.4


def _cost_of_streaming(segment: Segment) -> float:
    return segment.resident_bytes * (DERIVED_COST if segment.source.unpacks_into_home else 1)


class Relayout:
    """It acts between passes, under the devices' lock."""

    def __init__(self, placer: Placer) -> None:
        self._placer, self._device = placer, placer.device
        self._measured_for_review, self._quiet_passes = False, 0
        self._reuse = reuse.Reuse()

    def take_in_changes(self) -> None:
        placer = self._placer
        placer.place()
        placement = placer.placement
        if placement and (placement.has_changed or placer.replan_due):
            self._device.replan()
            placement.trim()
            placement.has_changed = placer.replan_due = False
            placer.review_due, self._quiet_passes = True, 0
            if self._is_full_of_holes(placement):
                placer.unplace()
                placer.place()
            elif not (placement.is_short() or placer.activity.any_active_other_is_short()):
                self._device.rest_ring()

    def close_gaps(self, offsets: dict[Segment, int]) -> None:
        """After some have changed size. All keep the order of those offsets, and so the ones
        below them stay resident."""
        placer, placement = self._placer, self._placer.placement
        placer.place()
        if placement and placement is placer.placement and placement.changed_bytes:
            segments = sorted(placer.dense_segments(), key=lambda s: offsets.get(s, placement.size))
            placement.changed_bytes = 0
            self._move(placement, segments, placer.lay_out_in_order(segments))

    def _is_full_of_holes(self, placement: Placement) -> bool:
        """Never before it has lost as much as a new layout would upload."""
        if placement.dropped_bytes < placement.stored_bytes:
            return False
        segments, page_bytes = self._placer.dense_segments(), placement.page_bytes
        sizes, offsets = [s.resident_bytes for s in segments], [s.offset for s in segments]
        worth_bytes = pages_touched(sizes, offsets, page_bytes) * page_bytes / (1 + HARMLESS_WASTE)
        return (
            round_up(sum(sizes), page_bytes) < worth_bytes
            and round_up(self._placer.lay_out(segments).size, page_bytes) < worth_bytes
        )

    def reconsider(self, placement: Placement) -> None:
        """Before a pass of a model that lacked room in its last."""
        if self._placer.graphs:
            return
        self._quiet_passes += 1
        segments, changed_bytes = self._placer.segments, placement.changed_bytes
        settled = not changed_bytes or self._quiet_passes > QUIET_PASSES
        ripe = settled or MODEL_PER_CHANGE * changed_bytes >= placement.stored_bytes
        if self._quiet_passes <= PASSES_BEFORE_READING_AGAIN and placement.transfers().ram_is_short:
            ripe = False
        is_due = self._placer.review_due and ripe and not segments.learning
        if not (is_due and placement.is_short()):
            self._follow_reuse(placement)
        elif segments.any_unmeasured and not self._measured_for_review:
            segments.learn_again()
            self._measured_for_review = True
        else:
            self._review(placement)

    def _review(self, placement: Placement) -> None:
        """Costs an upload of all that is resident: so once for a change, and for a clear gain."""
        self._placer.review_due = self._measured_for_review = False
        changed, placement.changed_bytes = placement.changed_bytes, 0
        segments = self._placer.dense_segments()
        sizes, work = [s.resident_bytes for s in segments], [s.work for s in segments]
        residency = placement.residency()
        # What the watermark would be without the holes.
        level = residency.resident_bytes if changed else residency.watermark_bytes
        layout = self._placer.lay_out(segments)
        now = unevenness(sizes, work, [each.offset for each in segments], residency.watermark_bytes)
        then = unevenness(sizes, work, layout.offsets, level)
        uneven = now > max(self._device.plan.ring_bytes, 1.5 * then)
        if changed and (uneven or self._would_stream_less(placement, segments, layout)):
            self._move(placement, segments, layout)
        elif uneven:
            self._placer.unplace()
            self._placer.install(segments, layout, level)

    def _would_stream_less(
        self, placement: Placement, segments: list[Segment], layout: Layout
    ) -> bool:
        device, page_bytes, residency = self._device, placement.page_bytes, placement.residency()
        used = [pair for pair in zip(segments, layout.offsets, strict=True) if pair[0].work]
        if not used:
            return False
        sizes = [each.resident_bytes for each, _ in used]
        held, watermark = residency.resident_bytes, residency.watermark_bytes
        room = held + device.transfers().ring_bytes + placement.vbar.lasting_spare_bytes()
        needed = round_up(max(offset + each.resident_bytes for each, offset in used), page_bytes)
        touched = pages_touched(sizes, [each.offset for each, _ in used], page_bytes)
        if needed <= room < touched * page_bytes:
            return True
        now = {each for each, _ in used if each.offset + each.resident_bytes > watermark}
        then = {each for each, offset in used if offset + each.resident_bytes > held}
        gain = sum(map(_cost_of_streaming, now)) - sum(map(_cost_of_streaming, then))
        ring_bytes = device.plan.ring_bytes
        outsize = any(each.resident_bytes > ring_bytes for each in now - then)
        return outsize or gain > max(ring_bytes, held // HELD_PER_WASTE)

    def _move(self, placement: Placement, segments: list[Segment], layout: Layout) -> None:
        """Keeps the page locks if it can."""
        fits = not placement.plain and layout.size <= placement.capacity
        if fits and placement.move(segments, layout):
            placement.trim()
        else:
            self._placer.unplace()
            self._placer.place()

    def _follow_reuse(self, placement: Placement) -> None:
        self._reuse.passes += 1
        if self._reuse.passes % reuse.WINDOW_PASSES:
            return
        segments, watermark = self._placer.dense_segments(), placement.vbar.watermark()
        if not self._reuse.new_layout_pays(segments, watermark):
            return
        layout = self._placer.lay_out(segments)
        if layout.size > placement.size or placement.plain:
            self._placer.unplace()
            self._placer.install(segments, layout, watermark)
        elif not placement.move(segments, layout):
            return
        self._reuse.forget_favourites()
