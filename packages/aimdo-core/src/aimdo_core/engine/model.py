"""One offloaded model: its locks, its calls and passes, and the stores that hold its segments."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError, ExhaustedError
from aimdo_core.base.interrupts import if_free
from aimdo_core.device import sizing, spill
from aimdo_core.device.client import Client
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import check_not_forked
from aimdo_core.device.torch_cache import CacheTrimmer
from aimdo_core.sources.counting import count_if_a_copy
from aimdo_core.sources.source import Source

from . import tickets
from .dense_store import DenseStore
from .expert_store import ExpertStore
from .held_leases import HeldLeases
from .oversize import exceeds_limit
from .placement import Placement
from .placer import Placer
from .ranking import Activity
from .segment import Segment
from .segments import Segments
from .store import Pool, Store

if TYPE_CHECKING:
    import torch

# A call that goes over its weights this many times holds a loop, and is treated as many passes.
PASSES_PER_CALL = 8

# Called under the devices' lock, after a model's first, second, fourth pass, and so on.
observers: list[Callable[[Model], None]] = []


class PackingPolicy:
    """Decides whether a model's sources are packed. This one is for before `compress` is known."""

    compress: bool | None = None
    follows_graphs = False  # it goes on deciding under those that will be captured again
    unsettled_passes = 0  # there are at least so many more before a graph is worth capturing

    def __init__(self, model: Model) -> None:
        pass

    def begin(self) -> None:
        """It has been chosen, perhaps again. Needs the model's lock."""

    def before_pass(self) -> None:
        """May be slow, and is called without the devices' lock."""

    def before_capture(self) -> None:
        """Of a graph that the program captures itself. Needs the model's lock."""

    def is_deciding(self) -> bool:
        """Whether more passes like the last would have it change a form."""
        return False

    def note_edit(self) -> None:
        pass

    def note_stack(self, segment: Segment) -> None:
        """It is read by slices, which its form does not allow."""

    def make_addressable(self) -> None:
        """Gives every weight a device address of its own."""


class DerivingPolicy:
    """Decides in what form derived weights are held. This one is for a model that has none."""

    def before_pass(self, model: Model) -> None:
        """May be slow, and is called without the devices' lock."""

    def before_capture(self, model: Model) -> None:
        pass

    def make_addressable(self, model: Model) -> None:
        pass


class Model(Client):
    """No part refers back to it, since a cycle would delay freeing its memory."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.module: weakref.ref[torch.nn.Module] | None = None
        self.title = "Weights without a model"  # for people, if it has no module
        # For reading, writing or replacing its sources, which may be slow. Take it before the
        # devices' lock, which every model's passes need.
        self.lock = threading.RLock()
        self.segments, self._trimmer = Segments(), CacheTrimmer(device, joins_blocks=True)
        with lock:
            self._spilling, self.spilled = _spilling_on(device), spill.Pass()
            self.activity = Activity(device)
            self.placer = Placer(device, self.segments, self.activity)
            self.dense = DenseStore(self.placer, self._trimmer)
            self.experts = ExpertStore(self.placer, self._trimmer)
        self.stores: tuple[Store, ...] = (self.experts, self.dense)  # the first to give way first
        self.packing, self.deriving = PackingPolicy(self), DerivingPolicy()
        # Host memory that the user holds, by the id of its segment.
        self.exported = weakref.WeakValueDictionary[int, "torch.UntypedStorage"]()
        self.calls = self.activity.calls
        self.uses_left = 0  # until a pass is taken to have ended with no call to mark it
        self.input_size = 0  # of its last pass, if a call marked that
        self.form = 0  # counts the changes after which the compiler must capture its graphs again
        self.has_tickets = False  # or has had
        self.has_trained = False  # it has been called with gradients on
        self._segment_count = 0  # as the last pass began
        self._bypassed_bytes = self._pass_count = 0
        device.admit(self)
        background.after_collection(self, device.client_left)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        duplicate = Model(self.device)
        duplicate.packing = type(self.packing)(duplicate)
        return duplicate

    def holds_lock(self) -> bool:
        """Whether this thread holds the model's."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def when_free(self, action: Callable[[], None]) -> None:
        """Does it under the model's lock, unless another thread is busy with its sources."""
        if_free(self.lock, action)

    @property
    def placement(self) -> Placement | None:
        return self.placer.placement

    def pools(self) -> list[Pool]:
        return [pool for store in self.stores if (pool := store.pool)]

    def store_of(self, segment: Segment) -> Store:
        return self.experts if segment.cached else self.dense

    # ---- As a device's client ----

    def demand(self) -> sizing.Demand:
        return sizing.greatest([store.demand() for store in self.stores])

    def pass_within(self, module: object) -> spill.Pass | None:
        return self.spilled if self.module and self.module() is module else None

    def adapt_to_limits(self) -> None:
        self.placer.pointers.release_own()
        for store in reversed(self.stores):
            store.adapt_to_limits()
        self._leave_driver_memory()

    def give_back_ram(self, wanted_bytes: int) -> int:
        given: list[int] = []
        self.when_free(lambda: given.append(self._drop_copies(wanted_bytes)))
        return sum(given)

    def _drop_copies(self, wanted_bytes: int) -> int:
        with lock:
            if self.placer.graphs or self.device.is_capturing():  # a graph keeps what it reads
                return 0
            given, cached = 0, [each for each in self.segments if each.source.origin]
            resident = self.dense.resident_segments() if cached else set()
            # One that is resident would have to be uploaded again, in its larger form.
            for segment in sorted(cached, key=resident.__contains__):
                if given < wanted_bytes and (origin := segment.source.origin):
                    given += segment.stored_bytes
                    self.change_source(segment, origin)
                    self.packing.note_edit()
            return given + self.experts.drop_copies(wanted_bytes - given)

    def last_active_at(self) -> float:
        return self.activity.active_at

    def let_go_after_fork(self) -> None:
        self.lock = threading.RLock()
        tickets.end_turn(self)
        self.placer.placement, self.placer.pointers = None, HeldLeases(self.device)
        for segment in self.segments:
            segment.slot = segment.cached = None

    # ---- Figures ----

    def figures(self) -> Counter[str]:
        with lock:
            own = Counter(
                weight_bytes=sum(segment.size for segment in self.segments),
                saved_bytes=sum(each.size - each.resident_bytes for each in self.segments),
                uploaded_bytes=self._bypassed_bytes,
            )
            return sum((store.figures() for store in self.stores), own)

    def held_bytes(self) -> int:
        return sum(pool.vbar.held_bytes() for pool in self.pools())

    def count_bypass(self, size: int) -> None:
        with lock:
            self._bypassed_bytes += size
            self.device.bypassed_bytes += size

    # ---- One segment ----

    def add(self, segment: Segment) -> None:
        self.placer.pointers.release_own()
        # Or replacing each weight in turn could outrun the freeing of the old ones.
        background.catch_up()
        count_if_a_copy(self.device, segment.source)
        with lock:
            self.placer.add(segment)
            self.segments.add(segment)
        self.packing.note_edit()
        self.uses_left = len(self.segments)

    def remove(self, segment: Segment) -> None:
        self.placer.pointers.release_own()
        with lock:
            self.store_of(segment).remove(segment)
            self.segments.remove(segment)
            self.placer.unplaced.pop(segment, None)
            if not self.segments:
                self.placer.unplace()
        self._leave_driver_memory()

    def change_source(self, segment: Segment, source: Source) -> None:
        """For one with the same true bytes. Needs this model's lock."""
        count_if_a_copy(self.device, source)
        with lock:
            self.notice_writes(segment)
            store = self.store_of(segment)
            if not store.change_source(segment, source):
                store.remove(segment)
                segment.change_source(source)

    def make_writable(self, segment: Segment) -> None:
        """Gives it a source to which the core writes back. Needs this model's lock."""
        from aimdo_core.sources.written import Written  # needs torch

        old, slot = segment.source, segment.slot
        if isinstance(old, Written) and old.private and not (slot and slot.needs_no_ram()):
            return
        new = Written(self.device.library, old, partial(_bring_back, weakref.ref(segment)))
        with lock:
            self.notice_writes(segment)
            if self.dense.change_source(segment, new, is_blank=True):
                return
        if not self.device.system_has_ram_for(segment.size):
            raise ExhaustedError(f"no RAM for {segment.name!r}, which is about to be written")
        new.host.copy_(old.read())
        self.change_source(segment, new)

    def invalidate(self, segment: Segment, begin: int = 0, end: int | None = None) -> None:
        """Those of its bytes on the host are about to change, or have changed. They are taken to
        account for any change of its source's version."""
        with lock:
            version = segment.source.version()
            self.store_of(segment).invalidate(segment, begin, segment.size if end is None else end)
            segment.seen_version = version

    def notice_writes(self, segment: Segment) -> None:
        """Those to tensors that share its source."""
        if segment.source.version() != segment.seen_version:
            self.invalidate(segment)

    def make_addressable(self) -> None:
        """Gives every weight a device address of its own."""
        self.packing.make_addressable()
        self.deriving.make_addressable(self)

    def note_whole_use(self, embedding: Segment) -> None:
        """It turns out to be read as any other weight is, and needs a place like theirs."""
        with lock:
            embedding.is_embedding, self.placer.replan_due = False, True
            is_first_pass = self.segments.learning and len(self.activity.starts) <= 1
            if is_first_pass or exceeds_limit(embedding, self.device):
                self.placer.unplace()
            elif placement := self.placement:
                placement.changed_bytes += embedding.resident_bytes
                self.device.replan(self.demand)

    # ---- Passes ----

    def enter_call(self, input_size: int) -> None:
        """For a thread's outermost call. Must be followed by `leave_call`, even if it raises."""
        check_not_forked()
        self._prepare_pass()
        with lock:
            self.calls.add(threading.get_ident())
            self._begin_pass(input_size)
            if self.has_tickets:  # unlike leases, they notice no writes
                for segment in self.segments:
                    if not segment.cached:
                        self.notice_writes(segment)
            if self.placement and not (self.segments.learning or self.placement.streams()):
                tickets.take_turn(self, self.device.library.hazard)
        self.device.library.aimdo_transfer_begin_call(self.device.handle)
        self._spilling.enter_call(self.spilled)

    def leave_call(self) -> None:
        """May be repeated."""
        check_not_forked()
        self._spilling.leave_call(self.spilled)
        with lock:
            tickets.end_turn(self)
            self.calls.discard(threading.get_ident())
            self.placer.pointers.release_own()
            self._end_pass()
        self.experts.after_pass()

    def continue_pass(self) -> None:
        """After a call that a backward pass and a step will follow. Their peak is this pass's."""
        self.has_trained, self.uses_left = True, len(self.segments) * PASSES_PER_CALL
        self._trimmer.is_training = True

    def explain_failure(self, error: BaseException) -> None:
        """Adds to torch's lack of memory why tensors did not spill."""
        if isinstance(error, RuntimeError) and not isinstance(error, AimdoError):
            self._spilling.explain(error)

    def next_pass(self) -> None:
        """Ends a pass for a model that is used through its parts, or that loops inside a call."""
        check_not_forked()
        with lock:
            self._end_pass()
        self.experts.after_pass()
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
            self.placer.pointers.release_own()
            self._end_pass()
            self.uses_left, self.activity.is_resting = 0, True

    def prepare_for_capture(self, *, is_renewable: bool) -> None:
        """Does now what its next pass would, since none of that can be done in the capture."""
        if not self.placer.graphs:
            self.when_free(lambda: self.deriving.before_capture(self))
            if not (is_renewable or self.calls):
                self.when_free(self.packing.before_capture)
        self._lock_experts()
        with lock:
            if self.placement:  # so that they can give way to it
                self.placement.bring_back()
            if self.activity.starts and not self.calls:
                self.dense.prepare_for_capture()
            if not self.placer.graphs and self.experts.is_short():
                self.dense.give_up_tables()

    def _prepare_pass(self) -> None:
        """Does what must not be done under the devices' lock."""
        if (cache := self.experts.pool) and not self.device.is_capturing():
            with lock:
                self.experts.review(cache)
        if not self.placer.graphs:
            self.deriving.before_pass(self)
            self.packing.before_pass()
        elif self.packing.follows_graphs and self.placer.has_only_renewable_graphs():
            self.packing.before_pass()
        self._lock_experts()
        self._leave_driver_memory()
        count, self._segment_count = self._segment_count, len(self.segments)
        if self.placer.replan_due or count != self._segment_count:
            background.catch_up()  # which vacates the homes of those that are gone

    def _lock_experts(self) -> None:
        """Not in the pass that routes them: one pass does not repay copying them."""
        if self.experts.pool and not self.device.is_capturing():
            self.when_free(lambda: self.experts.page_lock(self.exported))

    def _leave_driver_memory(self) -> None:
        """Moves the sources of experts that have been unlocked, since only freeing unlocks them."""
        if self.experts.left_in_driver_memory and not self.device.is_capturing():
            self.when_free(self._move_to_ordinary_ram)

    def _move_to_ordinary_ram(self) -> None:
        left = self.experts.left_in_driver_memory
        for segment in [each for each in left if id(each) not in self.exported]:
            is_read_there = segment.cached and segment.cached.locked
            if segment.source.in_driver_memory and not is_read_there:
                self.change_source(segment, segment.source.in_ordinary_ram())
                background.catch_up()  # which frees it, before the next is copied
            left.discard(segment)

    def _begin_pass(self, input_size: int | None) -> None:
        self.uses_left = len(self.segments) * (PASSES_PER_CALL if self.calls else 1)
        self.input_size = input_size or 0
        if not self.device.is_capturing():
            self.activity.begin_pass()
            self._spilling.begin_pass(self.spilled)
            if self.placer.tables_left_out and not (self.placer.graphs and self.experts.is_short()):
                self.placer.tables_left_out.clear()
            for store in self.stores:
                store.begin_pass(input_size)

    def _end_pass(self) -> None:
        device = self.device
        if device.is_capturing():
            return
        if not self.calls:
            self.uses_left = len(self.segments)
        self.activity.end_pass()
        self.segments.finish_learning()
        for store in reversed(self.stores):
            store.end_pass()
        self._trimmer.after_pass()
        if self.exported:
            # The user may write to those tensors next, while queued uploads still read them.
            device.wait_for_uploads()
            if self.experts.pool:
                device.wait()
        device.report_fallbacks()
        self._pass_count += 1
        for observe in observers if self._pass_count.bit_count() == 1 else ():
            observe(self)


def _bring_back(reference: weakref.ref[Segment]) -> None:
    if (segment := reference()) and (slot := segment.slot):
        slot.bring_back()


def _spilling_on(device: Device) -> spill.Spilling:
    from aimdo_core.spilling.spiller import Spiller  # needs torch

    device.spilling = device.spilling or Spiller(device)
    return device.spilling


def models_on(device: Device) -> list[Model]:
    with lock:
        return [client for client in device.clients if isinstance(client, Model)]
