"""One offloaded model: where its segments are placed, and what happens between its passes."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from aimdo_core.base import background
from aimdo_core.base.sizes import round_down
from aimdo_core.device import sizing
from aimdo_core.device.client import Client, Holdings
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import check_not_forked
from aimdo_core.device.torch_cache import CacheTrimmer
from aimdo_core.sources.source import Source

from . import reuse
from .held_leases import HeldLeases
from .layout import Layout, lay_out, unevenness
from .pass_timer import PassTimer
from .placement import Placement, skew_at_home
from .ranking import Activity
from .segment import Segment

if TYPE_CHECKING:
    import torch

# A call that goes over its weights this many times holds a loop, and is treated as many passes.
PASSES_PER_CALL = 8


class FormPolicy:
    """Decides which form a model's sources take. This one leaves them as they are."""

    def __init__(self, model: Model) -> None:
        pass

    def before_pass(self) -> None:
        pass

    def note_edit(self) -> None:
        pass

    def make_addressable(self) -> None:
        """Gives every weight a device address of its own."""


class Model(Client):
    def __init__(self, device: Device) -> None:
        self.device = device
        self.module: weakref.ref[torch.nn.Module] | None = None
        # For reading, writing or replacing its sources. Take it before the devices' lock.
        self.lock = threading.RLock()
        self.forms = FormPolicy(self)
        self.pointers = HeldLeases(device)
        # Host memory that the user holds, by the id of its segment.
        self.lent: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        self.totals: Counter[str] = Counter()  # of placements that are gone
        self.learning = True  # the first pass measures each segment's work
        self.editing = False  # sources are being replaced, so placing now would be in vain
        self.uses_left = 0  # until a pass is taken to have ended with no call to mark it
        self._segments: weakref.WeakKeyDictionary[Segment, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._ranks = itertools.count()
        self._laid_out_by_work = False
        self._reuse = reuse.Reuse()
        self._demand: sizing.Demand | None = None
        self._timer = PassTimer(device)
        self._trimmer = CacheTrimmer(device)
        with lock:
            self.activity = Activity(device)
            self.calls = self.activity.calls
            device.admit(self)
        background.after_collection(self, device.client_left)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        twin = Model(self.device)
        twin.forms = type(self.forms)(twin)
        return twin

    @property
    def placement(self) -> Placement | None:
        return self.activity.placement

    # ---- As a device's client ----

    def sizes_to_hold(self) -> dict[str, int]:
        return {segment.name: segment.size for segment in self.whole_segments()}

    def demand(self) -> sizing.Demand:
        if not (self._demand and self.placement):  # whatever changes it also unplaces
            self._demand = sizing.demand_of([each.stored_bytes for each in self.whole_segments()])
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
        if placement and placement.page_bytes > self._page_bytes(self.segments()):
            self.unplace()

    def let_go_after_fork(self) -> None:
        self.activity.placement, self.pointers = None, HeldLeases(self.device)
        for segment in self._segments:
            segment.slot = None

    # ---- Segments ----

    def segments(self) -> list[Segment]:
        """Those seen in use first, in that order; then the rest as they were added."""
        with lock:
            return [each for each, _ in sorted(self._segments.items(), key=lambda item: item[1])]

    def whole_segments(self) -> list[Segment]:
        """Those that have to be on the device whole."""
        return [segment for segment in self.segments() if not segment.looked_up]

    def resident_segments(self) -> set[Segment]:
        with lock:
            flags = self.placement.list_resident() if self.placement else None
            return {each for each in self._segments if flags and each.slot and flags[each.index]}

    def add(self, segment: Segment) -> None:
        with lock:
            self.unplace()
            self._segments[segment] = (1, next(self._ranks))
            self.uses_left = len(self._segments)

    def remove(self, segment: Segment) -> None:
        with lock:
            self.unplace()
            self._segments.pop(segment, None)
            segment.offloaded = False

    def change_source(self, segment: Segment, source: Source) -> None:
        """For one with the same true bytes. Needs this model's lock."""
        with lock:
            self.begin_edit()
            segment.change_source(source)

    def invalidate(self, segment: Segment, begin: int = 0, end: int | None = None) -> None:
        """Those of its bytes on the host are about to change, or have changed. On return no upload
        reads them, and the next lease brings them anew."""
        segment.seen_version = segment.source.version()
        if slot := segment.slot:
            library = self.device.library
            library.check(library.aimdo_weight_invalidate(slot.handle))

    def note_work(self, segment: Segment, rows: int) -> None:
        """Records a use in which it is applied to that many vectors."""
        if not segment.work:
            with lock:
                if segment.offloaded:
                    self._segments[segment] = (0, next(self._ranks))
        segment.work += segment.work_for(rows)

    def note_whole_use(self, table: Segment) -> None:
        """A table turns out to be read as any other weight is, and needs a place like theirs."""
        with lock:
            table.looked_up = False
            self.unplace()

    def begin_edit(self) -> None:
        self.unplace()
        self.forms.note_edit()
        self.editing = True
        self.uses_left = len(self._segments)

    def note_read_while_editing(self) -> None:
        """With no call to mark it, the edit is over once there has been a pass's worth of these."""
        self.uses_left -= 1
        if self.uses_left < 0:
            self.next_pass()

    def count_bypass(self, size: int) -> None:
        with lock:
            self.totals["uploaded_bytes"] += size
            self.device.bypassed_bytes += size

    # ---- Placement ----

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

    def unplace(self) -> None:
        with lock:
            self.pointers.release_own()
            if not self.placement:
                return
            self.placement.close()
            for segment in self._segments:
                segment.slot = None
            self.totals, self.activity.placement = self.running_totals(), None

    def place(self) -> None:
        with lock:
            if self.placement and not self.placement.in_service:
                self.unplace()  # it was interrupted
            if self.placement or not self._segments:
                return
            check_not_forked()
            self.device.replan(None if self.editing else self)
            segments = self.segments()
            layout = self._lay_out(segments)
            self._install(segments, layout, self._first_watermark(layout.size))

    def _page_bytes(self, segments: list[Segment]) -> int:
        return self.device.page_bytes(sum(segment.stored_bytes for segment in segments))

    def _lay_out(self, segments: list[Segment]) -> Layout:
        sizes = [each.stored_bytes + skew_at_home(each.source, self.device) for each in segments]
        work = [segment.work for segment in segments]
        known = not self.learning and any(work)
        if not known:
            work = [0 if segment.looked_up else segment.size for segment in segments]
        # One that was first used after the first pass is taken to be memory-bound.
        work = [cost or (s.heat and s.work_for(1)) for cost, s in zip(work, segments, strict=True)]
        tiers = reuse.tiers([segment.heat for segment in segments])
        device, page_bytes = self.device, self._page_bytes(segments)
        apart = not device.virtual_memory
        return lay_out(sizes, work, device.plan.ring_bytes, page_bytes, tiers, apart)

    def _install(self, segments: list[Segment], layout: Layout, watermark: int) -> None:
        page_bytes = self._page_bytes(segments)
        placement = Placement(self.device, segments, layout, page_bytes)
        # Below every model in use, so that it displaces only those that are idle.
        placement.vbar.deprioritize()
        self.activity.demote_idle_others()
        if watermark < layout.size:
            placement.vbar.set_watermark(round_down(max(watermark, 0), page_bytes))
        self.activity.placement, self.editing = placement, False
        for index, segment in enumerate(segments):
            segment.index, segment.offset = index, layout.offsets[index]
            segment.slot = placement.slot_at(index)
        placement.in_service = True

    def _first_watermark(self, size: int) -> int:
        """Starting at the top would upload weights only to evict them for lower ones."""
        device = self.device
        if device.spare_bytes() < size:
            device.runtime.empty_cache()
        room = device.spare_bytes() + self.activity.demote_idle_others()
        if room >= size:
            return size
        return int(room - max(0, device.plan.ring_bytes - device.transfers().ring_bytes))

    def _lay_out_by_work(self, placement: Placement) -> None:
        """Costs an upload of all that is resident: so once at most, and only for a clear gain."""
        self._laid_out_by_work = True
        segments = self.segments()
        sizes, work = [s.stored_bytes for s in segments], [s.work for s in segments]
        watermark = placement.residency().watermark_bytes
        layout = self._lay_out(segments)
        now = unevenness(sizes, work, [segment.offset for segment in segments], watermark)
        then = unevenness(sizes, work, layout.offsets, watermark)
        if now > max(self.device.plan.ring_bytes, 1.5 * then):
            self.unplace()
            self._install(segments, layout, watermark)

    def _follow_reuse(self, placement: Placement) -> None:
        self._reuse.passes += 1
        if self._reuse.passes % reuse.WINDOW_PASSES:
            return
        segments, watermark = self.segments(), placement.residency().watermark_bytes
        if not self._reuse.new_layout_pays(segments, watermark):
            return
        layout = self._lay_out(segments)
        if layout.size > placement.size or not self.device.virtual_memory:
            self.unplace()
            self._install(segments, layout, watermark)
        elif placement.move(segments, layout):
            for segment, offset in zip(segments, layout.offsets, strict=True):
                segment.offset = offset
        else:
            return
        self._reuse.forget_favourites()

    # ---- Passes ----

    def enter_call(self, input_size: int) -> None:
        """For a thread's outermost call. Must be followed by `leave_call`, even if it raises."""
        check_not_forked()
        with lock:
            self.calls.add(threading.get_ident())
            self._begin_pass(input_size)
        self.device.library.aimdo_transfer_begin_call(self.device.handle)

    def leave_call(self) -> None:
        """May be repeated."""
        check_not_forked()
        with lock:
            self.calls.discard(threading.get_ident())
            self.pointers.release_own()
            self._end_pass()

    def next_pass(self) -> None:
        """Ends a pass for a model that is used through its parts, or that loops inside a call."""
        check_not_forked()
        with lock:
            self._end_pass()
            self._begin_pass(None)

    def _begin_pass(self, input_size: int | None) -> None:
        self.uses_left = len(self._segments) * (PASSES_PER_CALL if self.calls else 1)
        if self.device.is_capturing():
            return
        self.forms.before_pass()
        self.activity.begin_pass()
        if self.placement and self.placement.segment_count != len(self._segments):
            self.unplace()  # a parameter was deleted
        if not (self.placement and self.placement.in_service):
            self.place()
        elif self.placement.is_short():
            self._regrow(self.placement, input_size)
        else:
            return
        if self.placement:
            first = bool(self.calls) and len(self.activity.starts) == 1
            self._timer.begin_pass(self.placement, first=first)

    def _regrow(self, placement: Placement, input_size: int | None) -> None:
        self._trimmer.before_short_pass(placement.page_bytes, input_size)
        bonus = self.activity.demote_idle_others()
        lacking = placement.residency().lacking_bytes
        ring_bytes = self.device.transfers().ring_bytes
        spare = placement.vbar.lasting_spare_bytes() + bonus
        if 0 < lacking <= spare + ring_bytes and not self.activity.any_active_other_is_short():
            self.device.rest_ring()
            bonus += ring_bytes
        elif ring_bytes and 0 < self.device.plan.ring_bytes - ring_bytes <= spare:
            self.device.rest_ring()  # it was cut short, and comes back whole
            return
        placement.vbar.recover(bonus)
        if lacking and not (self._laid_out_by_work or self.learning) and placement.is_short():
            self._lay_out_by_work(placement)
        elif lacking:
            self._follow_reuse(placement)

    def _end_pass(self) -> None:
        device = self.device
        if device.is_capturing():
            return
        if not self.calls:
            self.uses_left = len(self._segments)
        self.activity.end_pass()
        self._timer.end_pass()
        self.learning = self.learning and not any(segment.work for segment in self._segments)
        self._trimmer.after_pass()
        if self.placement:
            self.placement.settle()
        if self.lent:
            # The user may write to those tensors next, while queued uploads still read them.
            device.wait_for_uploads()
        device.report_fallbacks()


def models_on(device: Device) -> list[Model]:
    with lock:
        return [client for client in device.clients if isinstance(client, Model)]
