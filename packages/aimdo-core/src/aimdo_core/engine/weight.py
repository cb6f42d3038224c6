"""The bytes that offloaded tensors view: their source on the host, and leases on the device."""

from __future__ import annotations

import copy
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any

import torch

from aimdo_core.base.errors import CaptureError, warn_once
from aimdo_core.experts.route import Route
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.ram import Ram, copy_into_ram
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_tensors import bytes_of, view_like

from .lease import Acquire, Lease, SlotClosedError
from .loan import Loan
from .model import Model
from .segment import Segment
from .tickets import NO_TICKET, Ticket

# Those that took a loan most lately. Each new loan ends what it can of these, so that a loop over
# a model's parameters does not gather them all on the device.
_borrowers: deque[weakref.ref[Weight]] = deque(maxlen=8)


def end_recent_loans() -> None:
    for borrower in list(_borrowers):
        if weight := borrower():
            weight.try_to_end_loan()


def _detached_storage(host: torch.Tensor) -> torch.UntypedStorage:
    """A slice, so that moving it to shared memory or resizing it cannot free ours."""
    return host.untyped_storage()[:]  # type: ignore[no-any-return]


class Role(Enum):
    PARAMETER = auto()
    # These two are backed with real memory while their layer runs: see backing.py.
    BUFFER = auto()
    QUANTISED = auto()  # a parameter of a class of its own, or a tensor that belongs to one


class Weight:
    __slots__ = (
        "__weakref__", "_acquire", "_current_stream", "_exposed", "_saved", "cast_of", "kept",
        "loan", "model", "name", "role", "segment", "size", "tried", "write_lock",
    )  # fmt: skip

    def __init__(
        self,
        model: Model,
        name: str,
        source: Source,
        role: Role = Role.PARAMETER,
        cast_of: torch.Tensor | None = None,
    ) -> None:
        """Given `cast_of`, it is a passing cast of that tensor, and has no place in the model
        until it settles. It must be given a loan."""
        self.model, self.name, self.size = model, name, source.size
        self.role, self.cast_of = role, cast_of
        self.tried = False  # its layer has run with an ordinary copy, and did no harm to it
        self.kept: torch.UntypedStorage | None = None  # by which its loan lasts for ever
        self.segment = Segment(name, source)
        self.loan: Loan | None = None
        # Held from the reading of bytes that are to be changed, until they are written back.
        self.write_lock = threading.RLock()
        self._exposed = False  # it has a loan, or its host bytes may be written without a trace
        self._saved: weakref.ref[torch.UntypedStorage] | None = None
        self._acquire = model.device.library.aimdo_weight_acquire
        self._current_stream = model.device.current_stream
        if cast_of is None:
            model.add(self.segment)
        else:
            self.segment.offloaded = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        segment, source = self.segment, self.source
        with torch.inference_mode(False):
            if self.loan or source.takes_ram:
                values = self.read()
                source = Ram(values if self.packed and not self.loan else values.clone())
        twin = Weight(copy.deepcopy(self.model, memo), self.name, source, self.role)
        twin.segment.looked_up, twin.segment.packable = segment.looked_up, segment.packable
        twin.segment.slices = segment.slices
        return twin

    @property
    def source(self) -> Source:
        return self.segment.source

    @property
    def offloaded(self) -> bool:
        return self.segment.offloaded

    @property
    def packed(self) -> bool:
        return isinstance(self.source, PackedSource)

    @property
    def is_in_ram(self) -> bool:
        """As it is, so that its bytes can be handed out."""
        return isinstance(self.source, Ram)

    # ---- On the device ----

    def try_lease(self, acquire: Acquire | None = None) -> Lease | None:
        """None if there is no room just now, or if it is no longer offloaded."""
        model, segment = self.model, self.segment
        segment.uses += 1
        model.uses_left -= 1
        if model.uses_left < 0:
            model.next_pass()
        if model.device.recording and model.device.captures_this_stream():
            if loan := model.device.recording.note(self):
                return loan  # type: ignore[no-any-return]
        elif self._exposed and (loan := self._catch_up()):
            return loan
        if segment.source.version() != segment.seen_version:
            model.invalidate(segment)
        slot = segment.slot
        if not acquire and slot and (pin := slot.pin) and (address := pin(slot.pointer)):
            return slot if address == slot.address else slot.pinned_at(address)
        while segment.offloaded:
            try:
                if slot := segment.slot:
                    return slot.lease(acquire or self._acquire, self._current_stream())
            except SlotClosedError:
                pass
            if route := segment.route:
                if acquire is not model.device.library.aimdo_weight_acquire_at_home:
                    return self._lease_routed(route, acquire)
                segment.stays_whole = bool(model.calls)
                model.unroute(segment)
                del route  # so that its RAM is unlocked before the placement locks it
            model.place()
        return None

    def _lease_routed(self, route: Route, acquire: Acquire | None) -> Lease | None:
        device = self.model.device
        if acquire is device.library.aimdo_weight_acquire_if_room:
            return None
        mapping = route.mapping
        if acquire is not device.library.aimdo_weight_acquire_rows or not mapping or self.packed:
            return route.fetch_whole()
        if device.recording and device.captures_this_stream():
            device.recording.experts.note(None, mapping, 0)
        return mapping

    def route(self, *, broad: bool, index: int | None = None) -> Route | None:
        """In place of a lease, for reading some of its slices: nearly all if `broad`, or only the
        one at `index`. None if it is to be leased whole."""
        model, segment = self.model, self.segment
        if not (model.is_routed(segment) or self.loan or model.holds_lock()):
            if segment.source.rows not in (None, segment.slices):
                model.forms.note_stack(segment)
            model.route(segment, broad=broad)
        if not (route := segment.route):
            return None
        route.read_narrowly |= not broad
        # A loop over its slices is one use.
        model.uses_left -= index is None or index < route.last_slice
        route.last_slice = segment.slices if index is None else index
        if model.uses_left < 0:
            model.next_pass()
        recording = model.device.recording
        if recording and model.device.captures_this_stream():
            return None if recording.note(self) else segment.route
        return None if self.catch_up() else segment.route

    def ticket(self, lease: Lease, plain: torch.Tensor) -> Ticket:
        """For reading it there again without a lease, in this thread's turn."""
        model, slot, begin = self.model, self.segment.slot, lease.address
        library = model.device.library
        epoch = library.aimdo_weight_ticket(slot.handle, begin) if slot else 0
        if not epoch or self._exposed or model.learning:
            return NO_TICKET
        model.has_tickets = True
        return library.hazard, epoch, begin, begin + self.size, model, plain, plain.requires_grad

    def catch_up(self) -> Loan | None:
        """As a lease does, with changes to its bytes. Returns its loan, if it has one."""
        if self._exposed and (loan := self._catch_up()):
            return loan
        self.model.notice_writes(self.segment)
        return None

    def refuse_capture(self, action: str) -> None:
        """For what a replay would not repeat."""
        if self.model.device.captures_this_stream():
            raise CaptureError(
                f"a graph cannot {action} the offloaded {self.name!r}: do that outside the "
                "capture, and run the model once before it"
            )

    def note_work(self, rows: int) -> None:
        self.model.note_work(self.segment, rows)

    def temporary_copy(self, begin: int = 0, end: int | None = None) -> torch.UntypedStorage:
        """An ordinary copy on the device, for uses that a lease cannot serve."""
        self.refuse_capture("write to or copy")
        with torch.inference_mode(False):
            values = self.read()[begin:end]
            if begin:  # the driver rejects a copy that starts in page-locked memory and runs out
                values = values.clone()
            self.model.count_bypass(len(values))
            return values.to(self.model.device.torch_device, copy=True).untyped_storage()

    def _catch_up(self) -> Loan | None:
        """With what others may have done to its bytes. Returns the loan, if that goes on."""
        if self.cast_of is not None:
            return self.loan
        with self.write_lock:
            self.try_to_end_loan()
            if self.loan:
                return self.loan
            self._exposed = id(self.segment) in self.model.lent
            self.model.invalidate(self.segment)
        if self._exposed:
            warn_once(
                "the program holds the raw memory of some weights, as an array or a storage, so "
                "they are uploaded at every use. Copy what you need to keep, and drop the rest."
            )
        return None

    # ---- In memory that is not ours ----

    def borrow(self, loan: Loan) -> None:
        if self.cast_of is None:
            end_recent_loans()
            _borrowers.append(weakref.ref(self))
        with self.write_lock:
            self.loan, self._exposed = loan, True
        if self.cast_of is None:
            self.model.device.library.aimdo_hazard_revoke()

    def settle(self) -> None:
        """Makes a passing cast a weight like any other. It must come before any write."""
        if self.cast_of is not None:
            self.cast_of, self.segment.offloaded = None, True
            self.model.add(self.segment)

    def keep_on_device(self, storage: torch.UntypedStorage) -> None:
        """In that memory, which holds its bytes. It is offloaded no more."""
        self.refuse_capture("give memory of its own to")
        with self.write_lock:
            self.kept = storage[:]
            self.loan, self._exposed = Loan(storage, 0, self.size), True
        self.model.remove(self.segment)

    def move_to(self, model: Model, name: str) -> None:
        """On the same device."""
        self.model.remove(self.segment)
        self.model, self.name, self.segment.name, self.segment.offloaded = model, name, name, True
        model.add(self.segment)

    def hand_over(self) -> torch.UntypedStorage:
        """Its bytes on the device, for code that may keep them, and use them at any time."""
        self.settle()
        with self.write_lock:
            loan = self.loan or Loan(self.temporary_copy(), 0, self.size)
            # A slice, which counts as a holder of the loan's memory from now on.
            storage: torch.UntypedStorage = loan.storage[:]
            self.borrow(loan)
            return storage

    def try_to_end_loan(self) -> None:
        """Waits for no lock, since the caller may hold another model's."""
        if not self.loan or self.model.device.is_capturing():
            return
        self.settle()
        with ExitStack() as locks:
            for lock in (self.write_lock, self.model.lock):
                if not lock.acquire(blocking=False):
                    return
                locks.callback(lock.release)
            if (loan := self.loan) and not loan.is_shared():
                self.model.device.wait()  # its last holder may have written on any stream
                self._write_at_home(lambda host: host.copy_(loan.bytes()), 0, self.size)
                self.loan = None

    # ---- On the host ----

    def read(self) -> torch.Tensor:
        """Its true bytes, flat: those in RAM themselves, or else a passing copy."""
        loan = self.loan
        return loan.bytes().cpu() if loan else self.source.read()

    def load(self) -> Ram:
        """Brings it into RAM, from its file or its packed bytes."""
        with self.model.lock:
            return self.source if isinstance(self.source, Ram) else self._move_to_private_ram()

    def host_view(self, template: torch.Tensor) -> torch.Tensor:
        """The host bytes, seen as `template` sees the device's."""
        return view_like(template, self.read())

    def storage_to_save(self) -> torch.UntypedStorage:
        """For pickling, which only reads it. Tied tensors get the same one."""
        storage, values = self._saved() if self._saved else None, self.read()
        # Each reading of a file or a loan is another copy.
        if storage is None or not (
            storage.data_ptr() == values.data_ptr() or torch.equal(bytes_of(storage), values)
        ):
            storage = _detached_storage(values)
            self._saved = weakref.ref(storage)
        return storage

    def lend_storage(self) -> torch.UntypedStorage:
        """The host bytes, for a user who may write to them without a trace."""
        self.try_to_end_loan()
        if self.loan:
            return _detached_storage(self.read())
        with self.write_lock, self.model.lock:  # or it might be packed before it is known as lent
            host, lent = self.load().host, self.model.lent
            self.model.invalidate(self.segment)
            storage = lent.get(id(self.segment))
            if storage is None or storage.data_ptr() != host.data_ptr():
                storage = lent[id(self.segment)] = _detached_storage(host)
            self._exposed = True
            self.model.device.library.aimdo_hazard_revoke()
            return storage

    def write(self, change: Callable[[torch.Tensor], object], begin: int, end: int) -> None:
        """Calls `change` with all of the host bytes, to write to those from `begin` to `end`."""
        self.refuse_capture("write to")
        self.settle()
        with self.write_lock:
            if loan := self.loan:
                values = self.read()
                change(values)
                loan.bytes()[begin:end] = values[begin:end]
            else:
                self._write_at_home(change, begin, end)

    def _write_at_home(
        self, change: Callable[[torch.Tensor], object], begin: int, end: int
    ) -> None:
        model, segment = self.model, self.segment
        with model.lock:  # or it might be packed meanwhile
            host = self._own_ram().host
            model.notice_writes(segment)
            model.forms.note_edit()
            model.invalidate(segment, begin, end)
            try:
                change(host)
            finally:
                model.invalidate(segment, begin, end)  # another thread may have prefetched it

    def _own_ram(self) -> Ram:
        """A model on a GPU shares no memory with its checkpoint, nor with earlier state dicts."""
        ram = self.load()
        # What we lent should follow the write, but a mapped file (not resizable) must not.
        if id(self.segment) in self.model.lent and ram.host.untyped_storage().resizable():
            ram.private = True
        return ram if ram.private else self._move_to_private_ram()

    def _move_to_private_ram(self) -> Ram:
        self.model.notice_writes(self.segment)
        ram = copy_into_ram(self.source)
        self.model.change_source(self.segment, ram)
        return ram
