"""One offloaded model: where its weights are placed, and what happens between its passes."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from aimdo_core.base import background
from aimdo_core.base.sizes import round_down
from aimdo_core.device import sizing
from aimdo_core.device.device import Device, check_not_forked, lock
from aimdo_core.device.torch_cache import CacheTrimmer

from . import ranking, reuse
from .layout import Layout, lay_out, unevenness
from .leasing import PointerLeases
from .pass_timer import Observer
from .placement import Placement

if TYPE_CHECKING:
    import torch

    from .packing_policy import Policy
    from .weight import Weight

# A call that goes over its weights this many times holds a loop, and is treated as many passes.
LAPS_PER_CALL = 8


class Model:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.module: weakref.ref[torch.nn.Module] | None = None
        self.placement: Placement | None = None
        self.packing: Policy | None = None
        self.pointers = PointerLeases(self.device)
        # Host memory that the user holds, by the id of its weight.
        self.lent: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        self.totals: Counter[str] = Counter()  # of placements that are gone
        self.learning = True  # the first pass measures each weight's work
        self.editing = False  # host copies are being replaced, so placing now would be in vain
        self.calls: set[int] = set()  # the threads that are in one
        self.activity = ranking.Activity()
        self.uses_left = 0  # until a pass is taken to have ended with no call to mark it
        self._weights: weakref.WeakKeyDictionary[Weight, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._ranks = itertools.count()
        self._laid_out_by_work = False
        self._reuse = reuse.Reuse()
        self._demand: sizing.Demand | None = None
        self._observer = Observer(device)
        self._trimmer = CacheTrimmer(device)
        with lock:
            device.models.add(self)
        background.after_collection(self, device.model_left)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        twin = Model(self.device)
        twin.packing = self.packing and type(self.packing)(twin)
        return twin

    # ---- Weights ----

    def weights(self) -> list[Weight]:
        """Those seen in use first, in that order; then the rest as they were added."""
        with lock:
            return [weight for weight, _ in sorted(self._weights.items(), key=lambda item: item[1])]

    def sizes_to_hold(self) -> dict[Weight, int]:
        """Of the weights that have to be on the device whole."""
        return {weight: weight.size for weight in self.weights() if not weight.looked_up}

    def demand(self) -> sizing.Demand:
        if not (self._demand and self.placement):  # whatever changes it also unplaces
            self._demand = sizing.demand_of(
                [weight.stored_bytes for weight in self.sizes_to_hold()]
            )
        return self._demand

    def add(self, weight: Weight) -> None:
        with lock:
            self.unplace()
            self._weights[weight] = (1, next(self._ranks))
            self.uses_left = len(self._weights)

    def remove(self, weight: Weight) -> None:
        with lock:
            self.unplace()
            self._weights.pop(weight, None)
            weight.offloaded = False

    def note_first_use(self, weight: Weight) -> None:
        with lock:
            if weight.offloaded:
                self._weights[weight] = (0, next(self._ranks))

    def note_whole_use(self, table: Weight) -> None:
        """A table turns out to be read as any other weight is, and needs a place like theirs."""
        with lock:
            table.looked_up = False
            self.unplace()

    def begin_edit(self) -> None:
        self.unplace()
        if self.packing:
            self.packing.note_edit()
        self.editing = True
        self.uses_left = len(self._weights)

    def note_read_while_editing(self) -> None:
        """With no call to mark it, the edit is over once there has been a pass's worth of these."""
        self.uses_left -= 1
        if self.uses_left < 0:
            self.lap()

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
            for weight in self._weights:
                weight.slot = None
            self.totals, self.placement = self.running_totals(), None

    def disown_placement(self) -> None:
        """In a forked child, which may not touch it."""
        self.placement, self.pointers = None, PointerLeases(self.device)
        for weight in self._weights:
            weight.slot = None

    def place(self) -> None:
        with lock:
            if self.placement and not self.placement.in_service:
                self.unplace()  # it was interrupted
            if self.placement or not self._weights:
                return
            check_not_forked()
            self.device.replan(None if self.editing else self)
            weights = self.weights()
            layout = self._lay_out(weights)
            self._install(weights, layout, self._first_watermark(layout.size))

    def adapt_to_budget(self) -> None:
        self.pointers.release_own()
        placement = self.placement
        if placement and placement.page_bytes > self._page_bytes(self.weights()):
            self.unplace()

    def _page_bytes(self, weights: list[Weight]) -> int:
        return self.device.page_bytes(sum(weight.stored_bytes for weight in weights))

    def _lay_out(self, weights: list[Weight]) -> Layout:
        sizes = [weight.footprint for weight in weights]
        work = [weight.work for weight in weights]
        known = not self.learning and any(work)
        if not known:
            work = [0 if weight.looked_up else weight.size for weight in weights]
        # One that was first used after the first pass is taken to be memory-bound.
        work = [cost or (w.heat and w.work_for(1)) for cost, w in zip(work, weights, strict=True)]
        tiers = reuse.tiers([weight.heat for weight in weights])
        device, page_bytes = self.device, self._page_bytes(weights)
        apart = not device.virtual_memory
        return lay_out(sizes, work, device.plan.ring_bytes, page_bytes, tiers, apart)

    def _install(self, weights: list[Weight], layout: Layout, watermark: int) -> None:
        page_bytes = self._page_bytes(weights)
        placement = Placement(self.device, weights, layout, page_bytes)
        # Below every model in use, so that it displaces only those that are idle.
        placement.deprioritize()
        ranking.demote_idle(self)
        if watermark < layout.size:
            placement.set_watermark(round_down(max(watermark, 0), page_bytes))
        self.placement, self.editing = placement, False
        for index, weight in enumerate(weights):
            weight.index, weight.offset = index, layout.offsets[index]
            weight.slot = (placement, placement.handle_of(index), weight.packed)
        placement.in_service = True

    def _first_watermark(self, size: int) -> int:
        """Starting at the top would upload weights only to evict them for lower ones."""
        device = self.device
        if device.spare_bytes() < size:
            device.runtime.empty_cache()
        room = device.spare_bytes() + ranking.demote_idle(self)
        if room >= size:
            return size
        return int(room - max(0, device.plan.ring_bytes - device.transfers().ring_bytes))

    def _lay_out_by_work(self, placement: Placement) -> None:
        """Costs an upload of all that is resident: so once at most, and only for a clear gain."""
        self._laid_out_by_work = True
        weights = self.weights()
        sizes, work = [w.stored_bytes for w in weights], [w.work for w in weights]
        watermark = placement.residency().watermark_bytes
        layout = self._lay_out(weights)
        now = unevenness(sizes, work, [weight.offset for weight in weights], watermark)
        then = unevenness(sizes, work, layout.offsets, watermark)
        if now > max(self.device.plan.ring_bytes, 1.5 * then):
            self.unplace()
            self._install(weights, layout, watermark)

    def _follow_reuse(self, placement: Placement) -> None:
        self._reuse.passes += 1
        if self._reuse.passes % reuse.WINDOW_PASSES:
            return
        weights, watermark = self.weights(), placement.residency().watermark_bytes
        if not self._reuse.new_layout_pays(weights, watermark):
            return
        layout = self._lay_out(weights)
        if layout.size > placement.size or not self.device.virtual_memory:
            self.unplace()
            self._install(weights, layout, watermark)
        elif placement.move(weights, layout):
            for weight, offset in zip(weights, layout.offsets, strict=True):
                weight.offset = offset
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

    def lap(self) -> None:
        """Ends a pass for a model that is used through its parts, or that loops inside a call."""
        check_not_forked()
        with lock:
            self._end_pass()
            self._begin_pass(None)

    def _begin_pass(self, input_size: int | None) -> None:
        self.uses_left = len(self._weights) * (LAPS_PER_CALL if self.calls else 1)
        if self.device.library.aimdo_capture_active():
            return
        if self.packing:
            self.packing.before_pass()
        self.activity.begin_pass()
        if self.placement and self.placement.weight_count != len(self._weights):
            self.unplace()  # a parameter was deleted
        if not (self.placement and self.placement.in_service):
            self.place()
        elif self.placement.is_short():
            self._regrow(self.placement, input_size)
        else:
            return
        if self.placement:
            first = bool(self.calls) and len(self.activity.starts) == 1
            self._observer.begin_pass(self.placement, first=first)

    def _regrow(self, placement: Placement, input_size: int | None) -> None:
        self._trimmer.before_short_pass(placement.page_bytes, input_size)
        bonus = ranking.demote_idle(self)
        lacking = placement.residency().lacking_bytes
        ring_bytes = self.device.transfers().ring_bytes
        spare = placement.lasting_spare_bytes() + bonus
        if 0 < lacking <= spare + ring_bytes and not ranking.any_active_is_short(self):
            self.device.rest_ring()
            bonus += ring_bytes
        elif ring_bytes and 0 < self.device.plan.ring_bytes - ring_bytes <= spare:
            self.device.rest_ring()  # it was cut short, and comes back whole
            return
        placement.recover(bonus)
        if lacking and not (self._laid_out_by_work or self.learning) and placement.is_short():
            self._lay_out_by_work(placement)
        elif lacking:
            self._follow_reuse(placement)

    def _end_pass(self) -> None:
        device = self.device
        if device.library.aimdo_capture_active():
            return
        if not self.calls:
            self.uses_left = len(self._weights)
        self.activity.end_pass()
        self._observer.end_pass()
        self.learning = self.learning and not any(weight.work for weight in self._weights)
        self._trimmer.after_pass()
        if self.placement:
            self.placement.settle()
        if self.lent:
            # The user may write to those tensors next, while queued uploads still read them.
            device.library.check(device.library.aimdo_transfer_drain(device.handle))
        device.report_fallbacks()
