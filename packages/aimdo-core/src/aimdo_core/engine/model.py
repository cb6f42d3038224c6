"""One offloaded model, and what happens between its passes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aimdo_core.base import background
from aimdo_core.base.interrupts import if_free
from aimdo_core.device import sizing
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import check_not_forked
from aimdo_core.device.torch_cache import CacheTrimmer
from aimdo_core.sources.source import Source

from . import tickets
from .expert_store import Routing
from .held_leases import HeldLeases
from .pass_timer import PassTimer
from .placement import Placement
from .repeats import Repeats
from .segment import Segment

if TYPE_CHECKING:
    import torch

    from aimdo_core.experts.cache import Cache

# A call that goes over its weights this many times holds a loop, and is treated as many passes.
PASSES_PER_CALL = 8


class PackingPolicy:
    """Decides which form a model's sources take. This one leaves them as they are."""

    def __init__(self, model: Model) -> None:
        pass

    def before_pass(self) -> None:
        """May be slow, and is called without the devices' lock."""

    def note_edit(self) -> None:
        pass

    def note_stack(self, segment: Segment) -> None:
        """It is read by slices, which its form does not allow."""

    def make_addressable(self) -> None:
        """Gives every weight a device address of its own."""


class Model(Routing):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.module: weakref.ref[torch.nn.Module] | None = None
        self.title = "Weights without a model"  # for people, if it has no module
        # For reading, writing or replacing its sources, which may be slow. Take it before the
        # devices' lock, which every model's passes need.
        self.lock = threading.RLock()
        self.packing = PackingPolicy(self)
        # Host memory that the user holds, by the id of its segment.
        self.exported: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        self.calls = self.activity.calls
        self.uses_left = 0  # until a pass is taken to have ended with no call to mark it
        self.has_tickets = False  # or has had
        self._segment_count = 0  # as the last pass began
        self._repeats = Repeats()
        self._timer = PassTimer(device)
        self._trimmer = CacheTrimmer(device)
        device.admit(self)
        background.after_collection(self, device.client_left)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        duplicate = Model(self.device)
        duplicate.packing = type(self.packing)(duplicate)
        return duplicate

    def let_go_after_fork(self) -> None:
        self.lock = threading.RLock()
        tickets.end_turn(self)
        self.activity.placement, self.pointers = None, HeldLeases(self.device)
        for segment in self._segments:
            segment.slot = segment.cached = None

    def demand(self) -> sizing.Demand:
        return super().demand()._replace(least_ring_bytes=self._repeats.ring_bytes)

    def holds_lock(self) -> bool:
        """Whether this thread holds the model's."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def when_free(self, action: Callable[[], None]) -> None:
        """Does it under the model's lock, unless another thread is busy with its sources."""
        if_free(self.lock, action)

    # ---- Segments ----

    def add(self, segment: Segment) -> None:
        super().add(segment)
        self.packing.note_edit()
        self.uses_left = len(self._segments)

    def change_source(self, segment: Segment, source: Source) -> None:
        """For one with the same true bytes. Needs this model's lock."""
        self.packing.note_edit()
        self.change_form(segment, source)

    def note_whole_use(self, table: Segment) -> None:
        """A table turns out to be read as any other weight is, and needs a place like theirs."""
        with lock:
            table.is_embedding, self._replan_due = False, True
            if self.learning and len(self.activity.starts) <= 1:
                self.unplace()
            elif placement := self.placement:
                placement.changed_bytes += table.stored_bytes
                self.device.replan(self)

    # ---- Passes ----

    def enter_call(self, input_size: int) -> None:
        """For a thread's outermost call. Must be followed by `leave_call`, even if it raises."""
        check_not_forked()
        self._prepare_pass()
        with lock:
            self.calls.add(threading.get_ident())
            self._begin_pass(input_size)
            if self.has_tickets:  # unlike leases, they notice no writes
                for segment in self._segments:
                    self.notice_writes(segment)
            if self.placement and not (self.learning or self.placement.is_short()):
                tickets.take_turn(self, self.device.library.hazard)
        self.device.library.aimdo_transfer_begin_call(self.device.handle)

    def leave_call(self) -> None:
        """May be repeated."""
        check_not_forked()
        with lock:
            tickets.end_turn(self)
            self.calls.discard(threading.get_ident())
            self.pointers.release_own()
            self._end_pass()

    def next_pass(self) -> None:
        """Ends a pass for a model that is used through its parts, or that loops inside a call."""
        check_not_forked()
        with lock:
            self._end_pass()
        if not self.holds_lock():  # or this lease may be part of a write, to bytes that must stay
            self._prepare_pass()
        with lock:
            self._begin_pass(None)

    def wake(self) -> None:
        """It is about to run, so its next use begins a pass."""
        self.uses_left, self.activity.is_resting = 0, False

    def rest(self) -> None:
        """It has done for now, so others need not wait to see that it is idle."""
        with lock:
            self.pointers.release_own()
            self._end_pass()
            self.uses_left, self.activity.is_resting = 0, True

    def prepare_for_capture(self) -> None:
        """Does now what its next pass would, since none of that can be done in the capture."""
        self._lock_experts()
        with lock:
            if self.calls or not self.activity.starts:
                return
            self._take_in_changes()
            placement = self.placement
            if placement and placement.residency().lacking_bytes:
                self._rearrange(placement)

    def _prepare_pass(self) -> None:
        """Does what must not be done under the devices' lock."""
        if (cache := self.cache) and not self.device.is_capturing():
            with lock:
                self._review_routes(cache)
        if not self.graphs:
            self.packing.before_pass()
        self._lock_experts()
        count, self._segment_count = self._segment_count, self.segment_count()
        if self._replan_due or count != self._segment_count:
            background.catch_up()  # which vacates the homes of those that are gone

    def _lock_experts(self) -> None:
        """Not in the pass that routes them: one pass does not repay copying them."""
        if self.cache and not self.device.is_capturing():
            self.when_free(lambda: self._map_routes(self.exported))

    def _begin_pass(self, input_size: int | None) -> None:
        self.uses_left = len(self._segments) * (PASSES_PER_CALL if self.calls else 1)
        if self.device.is_capturing():
            return
        self.activity.begin_pass()
        if cache := self.cache:
            self._regrow_cache(cache, input_size)
        placement = self.placement
        changed = not placement or not placement.in_service or placement.has_changed
        if changed or self._replan_due or self._homeless:
            self._take_in_changes()
        elif placement and not placement.is_short():
            return
        if placement and placement is self.placement and placement.is_short():
            self._regrow(placement, input_size)
        if self.placement:
            first = bool(self.calls) and len(self.activity.starts) == 1
            self._timer.begin_pass(self.placement, first=first)

    def _regrow_cache(self, cache: Cache, input_size: int | None) -> None:
        if not cache.is_short() or self.lacks_room():
            return
        if not (self.placement and self.placement.is_short()):  # or its turn comes next
            self._trimmer.before_short_pass(cache.page_bytes, input_size)
        cache.regrow(self.activity.demote_idle_others())

    def _regrow(self, placement: Placement, input_size: int | None) -> None:
        self._trimmer.before_short_pass(placement.page_bytes, input_size)
        if input_size is not None:
            held = (self.device.plan.ring_bytes, placement.residency().resident_bytes)
            if self._repeats.reconsider(placement.transfers(), *held):
                self.device.replan()
        lacking = placement.residency().lacking_bytes
        bonus = self.activity.demote_caches() if lacking else 0
        bonus += self.activity.demote_idle_others()
        ring_bytes = self.device.transfers().ring_bytes
        spare = placement.vbar.lasting_spare_bytes() + bonus
        if 0 < lacking <= spare + ring_bytes and not self.activity.any_active_other_is_short():
            self.device.rest_ring()
            bonus += ring_bytes
        elif ring_bytes and 0 < self.device.plan.ring_bytes - ring_bytes <= spare:
            self.device.rest_ring()  # it was cut short, and comes back whole
            return
        placement.vbar.recover(bonus)
        if lacking:
            self._rearrange(placement)

    def _end_pass(self) -> None:
        device = self.device
        if device.is_capturing():
            return
        if not self.calls:
            self.uses_left = len(self._segments)
        self.activity.end_pass()
        self._timer.end_pass()
        self._finish_learning()
        self._trimmer.after_pass()
        if self.placement:
            self.placement.settle()
        if cache := self.cache:
            cache.prefill.end()
            cache.meter.end_pass()
        if self.exported:
            # The user may write to those tensors next, while queued uploads still read them.
            device.wait_for_uploads()
            if cache:
                device.wait()
        device.report_fallbacks()


def models_on(device: Device) -> list[Model]:
    with lock:
        return [client for client in device.clients if isinstance(client, Model)]
