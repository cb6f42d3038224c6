"""The bytes that offloaded tensors view: their source on the host, and leases on the device."""

from __future__ import annotations

import copy
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch

from aimdo_core.base.errors import CaptureError, warn_once
from aimdo_core.base.interrupts import if_free, then_always
from aimdo_core.engine.lease import Acquire, Lease, SlotClosedError
from aimdo_core.engine.model import Model
from aimdo_core.engine.segment import Segment
from aimdo_core.engine.tickets import NO_TICKET, Ticket
from aimdo_core.experts.cached_stack import CachedStack
from aimdo_core.memory.watch import Watch
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.ram import Ram, copy_into_ram
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.internals import compile_context, inference_mode
from aimdo_core.torch_compat.plain_tensors import bytes_of, view_like

from .raw_access import RawAccess
from .shared_storage import KeptStorage, SharedStorage

# Those that took a loan most lately. Each new loan ends what it can of these, so that a loop over
# a model's parameters does not gather them all on the device.
_shared: deque[weakref.ref[Weight]] = deque(maxlen=8)


def unshare_recent() -> None:
    for reference in list(_shared):
        if weight := reference():
            weight.try_to_unshare()


# The same for those that have lent a copy.
_copied: deque[weakref.ref[Weight]] = deque(maxlen=8)


def _notice_copies() -> None:
    for reference in list(_copied):
        if weight := reference():
            weight.notice_raw_writes_if_free()


# Those whose view of their file may have been written to.
_viewed: weakref.WeakSet[Weight] = weakref.WeakSet()


def _before_fork() -> None:
    """A child gets no notice of writers, so it must inherit no storage that views a file."""
    while _viewed:
        _viewed.pop().notice_raw_writes_if_free()


if sys.platform == "linux":
    os.register_at_fork(before=_before_fork)


def _detached_storage(host: torch.Tensor) -> torch.UntypedStorage:
    """A slice, so that moving it to shared memory or resizing it cannot free ours."""
    return host.untyped_storage()[:]  # type: ignore[no-any-return]


class Role(Enum):
    PARAMETER = auto()
    # These two are backed with real memory while their layer runs: see materialising.py.
    BUFFER = auto()
    QUANTISED = auto()  # a parameter of a class of its own, or a tensor that belongs to one


class Weight:
    __slots__ = (
        "__weakref__",
        "_acquire",
        "_current_stream",
        "_exposed",
        "_meta_storage",
        "_saved",
        "cast_of",
        "kept",
        "model",
        "name",
        "raw",
        "role",
        "segment",
        "shared",
        "size",
        "tried",
        "write_lock",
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
        self.kept: torch.UntypedStorage | None = None  # the memory of a loan that lasts for ever
        self.segment = Segment(name, source)
        self.shared: SharedStorage | None = None
        # Held from the reading of bytes that are to be changed, until they are written back.
        self.write_lock = threading.RLock()
        self._exposed = False  # it has a loan, or its bytes may be written without a trace
        self.raw = RawAccess()
        self._meta_storage: torch.UntypedStorage | None = None
        self._saved: weakref.ref[torch.UntypedStorage] | None = None
        self._acquire = model.device.library.aimdo_weight_acquire
        self._current_stream = model.device.current_stream
        if cast_of is None:
            model.add(self.segment)
        else:
            self.segment.offloaded = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        self.notice_raw_writes()
        segment, source = self.segment, self.source
        with inference_mode(False):
            if self.shared or source.takes_ram:
                values = self.read()
                source = Ram(values if self.packed and not self.shared else values.clone())
        duplicate = Weight(copy.deepcopy(self.model, memo), self.name, source, self.role)
        duplicate.segment.is_embedding, duplicate.segment.packable = (
            segment.is_embedding,
            segment.packable,
        )
        duplicate.segment.slices = segment.slices
        return duplicate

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
            if shared := model.device.recording.note(self):
                return shared  # type: ignore[no-any-return]
        elif self._exposed and (shared := self._catch_up()):
            return shared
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
            if route := segment.cached:
                if acquire is not model.device.library.aimdo_weight_acquire_at_home:
                    return self._lease_routed(route, acquire)
                segment.stays_whole = bool(model.calls)
                model.unroute(segment)
                del route  # so that its RAM is unlocked before the placement locks it
            model.place()
        return None

    def _lease_routed(self, route: CachedStack, acquire: Acquire | None) -> Lease | None:
        device = self.model.device
        if acquire is device.library.aimdo_weight_acquire_if_room:
            return None
        locked = route.locked
        if acquire is not device.library.aimdo_weight_acquire_rows or not locked or self.packed:
            return route.fetch_whole()
        if device.recording and device.captures_this_stream():
            device.recording.experts.note(None, locked, 0)
        return locked

    def route(self, *, dense: bool, index: int | None = None) -> CachedStack | None:
        """In place of a lease, for reading some of its slices: nearly all if `dense`, or only the
        one at `index`. None if it is to be leased whole."""
        model, segment = self.model, self.segment
        if not (model.is_routed(segment) or self.shared or model.holds_lock()):
            if segment.source.rows not in (None, segment.slices):
                model.packing.note_stack(segment)
            model.route(segment, dense=dense)
        if not (route := segment.cached):
            return None
        route.read_sparsely |= not dense
        # A loop over its slices is one use.
        model.uses_left -= index is None or index < route.last_slice
        route.last_slice = segment.slices if index is None else index
        if model.uses_left < 0:
            model.next_pass()
        recording = model.device.recording
        if recording and model.device.captures_this_stream():
            return None if recording.note(self) else segment.cached
        return None if self.catch_up() else segment.cached

    def ticket(self, lease: Lease, plain: torch.Tensor) -> Ticket:
        """For reading it there again without a lease, in this thread's turn."""
        model, slot, begin = self.model, self.segment.slot, lease.address
        library = model.device.library
        epoch = library.aimdo_weight_ticket(slot.handle, begin) if slot else 0
        if not epoch or self._exposed or model.learning:
            return NO_TICKET
        model.has_tickets = True
        return library.hazard, epoch, begin, begin + self.size, model, plain, plain.requires_grad

    def catch_up(self) -> SharedStorage | None:
        """As a lease does, with changes to its bytes. Returns its loan, if it has one."""
        if self._exposed and (shared := self._catch_up()):
            return shared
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
        with inference_mode(False):
            values = self.read()[begin:end]
            if begin:  # the driver rejects a copy that starts in page-locked memory and runs out
                values = values.clone()
            self.model.count_bypass(len(values))
            return values.to(self.model.device.torch_device, copy=True).untyped_storage()

    def _catch_up(self) -> SharedStorage | None:
        """With what others may have done to its bytes. Returns the loan, if that goes on."""
        if self.cast_of is not None:
            return self.shared
        with self.write_lock:
            self.notice_raw_writes()
            self.try_to_unshare()
            if self.shared:
                return self.shared
            if self.raw.was_exported:
                self.model.invalidate(self.segment)
            self.raw.was_exported = id(self.segment) in self.model.exported
            self._exposed = self.raw.was_exported or bool(self.raw.watches)
        if self.raw.was_exported:
            warn_once(
                "the program holds the raw memory of some weights, as an array or a storage, so "
                "they are uploaded at every use. Copy what you need to keep, and drop the rest."
            )
        return None

    # ---- In memory that is not ours ----

    def share(self, shared: SharedStorage) -> None:
        if self.cast_of is None:
            unshare_recent()
            _shared.append(weakref.ref(self))
        with self.write_lock:
            self.shared, self._exposed = shared, True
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
            self.kept = storage
            self.shared, self._exposed = KeptStorage(storage), True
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
            shared = self.shared or SharedStorage(self.temporary_copy(), 0, self.size)
            # A slice, which counts as a holder of the loan's memory from now on.
            storage: torch.UntypedStorage = shared.storage[:]
            self.share(shared)
            return storage

    def try_to_unshare(self) -> None:
        """Waits for no lock, since the caller may hold another model's."""
        if not self.shared or self.model.device.is_capturing():
            return
        self.settle()
        self._if_free(self._unshare)

    def _if_free(self, action: Callable[[], None]) -> None:
        if_free(self.write_lock, lambda: self.model.when_free(action))

    def _unshare(self) -> None:
        if (shared := self.shared) and not shared.is_shared():
            self.model.device.wait()  # its last holder may have written on any stream
            self._write_at_home(lambda host: host.copy_(shared.bytes()), [(0, self.size)])
            self.shared = None

    # ---- Writes that leave no trace ----

    def _expose(self) -> None:
        self._exposed = True
        self.model.device.library.aimdo_hazard_revoke()

    def add_watch(self, watch: Watch) -> None:
        with self.write_lock:
            self.raw.watches.append(watch)
            self._expose()

    def notice_raw_writes(self) -> None:
        if self.raw.watches or self.raw.view_is_unseen:
            with self.write_lock:
                self.raw.pass_on(
                    self.model, self.segment, lambda change: self.write(change, 0, self.size)
                )

    def notice_raw_writes_if_free(self) -> None:
        self._if_free(self.notice_raw_writes)

    def _refill_home(self) -> None:
        if lease := self.try_lease(self.model.device.library.aimdo_weight_acquire_at_home):
            lease.release()

    # ---- On the host ----

    def read(self) -> torch.Tensor:
        """Its true bytes, flat: those in RAM themselves, or else a passing copy."""
        self.notice_raw_writes()
        shared = self.shared
        return shared.bytes()[: self.size].cpu() if shared else self.source.read()

    def load(self) -> Ram:
        """Brings it into RAM, from its file or its packed bytes."""
        self.notice_raw_writes()
        with self.model.lock:
            return self.source if isinstance(self.source, Ram) else self.move_to_private_ram()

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

    def storage(self) -> torch.UntypedStorage:
        """What `untyped_storage` gives. Libraries tell tied weights by it, so that takes no RAM."""
        if compile_context():  # which keeps what it is given, but wants only a size and an identity
            if self._meta_storage is None:
                self._meta_storage = torch.UntypedStorage(self.size, device="meta")  # type: ignore[no-untyped-call]
            return self._meta_storage
        self.try_to_unshare()
        if self.shared:
            return self.shared.storage[:]  # type: ignore[no-any-return]
        with self.write_lock, self.model.lock:
            if (view := self.raw.export_view(self.source)) is None:
                return self.export_storage()
            _viewed.add(self)
            return self._export(view)

    def export_storage(self) -> torch.UntypedStorage:
        """The host bytes, for a user who may write to them without a trace."""
        self.try_to_unshare()
        if self.shared:
            values = self.read()
            is_shared_itself = values.data_ptr() == self.shared.address
            return _detached_storage(values) if is_shared_itself else self.export_copy(values)
        with self.write_lock, self.model.lock:  # or it might be packed before it is known as lent
            host = self.load().host
            self.model.invalidate(self.segment)
            self.raw.was_exported = True
            return self._export(host)

    def export_copy(self, values: torch.Tensor) -> torch.UntypedStorage:
        """Of its bytes. What is written there reaches the weight."""
        _notice_copies()
        storage = _detached_storage(values)
        self.add_watch(Watch(self.model.device, values, weakref.ref(storage)))
        _copied.append(weakref.ref(self))
        return storage

    def _export(self, host: torch.Tensor) -> torch.UntypedStorage:
        storage = self.model.exported.get(id(self.segment))
        if storage is None or storage.data_ptr() != host.data_ptr():
            storage = self.model.exported[id(self.segment)] = _detached_storage(host)
        self._expose()
        return storage

    def write(self, change: Callable[[torch.Tensor], object], begin: int, end: int) -> None:
        """Calls `change` with all of the host bytes, to write to those from `begin` to `end`."""
        self.write_spans(change, [(begin, end)])

    def write_spans(
        self, change: Callable[[torch.Tensor], object], spans: Sequence[tuple[int, int]]
    ) -> None:
        self.refuse_capture("write to")
        self.settle()
        with self.write_lock:
            self.notice_raw_writes()
            if shared := self.shared:
                values = self.read()
                change(values)
                for begin, end in spans:
                    shared.bytes()[begin:end] = values[begin:end]
                return
            self._write_at_home(change, spans)
            self.raw.after_write(self._refill_home)

    def _write_at_home(
        self, change: Callable[[torch.Tensor], object], spans: Sequence[tuple[int, int]]
    ) -> None:
        model, segment = self.model, self.segment

        def invalidate() -> None:
            for span in spans:
                model.invalidate(segment, *span)

        with model.lock:  # or it might be packed meanwhile
            ram = self.load()
            host = (ram if ram.private else self.move_to_private_ram()).host
            model.notice_writes(segment)
            model.packing.note_edit()
            invalidate()
            then_always(lambda: change(host), invalidate)  # another thread may have prefetched it

    def move_to_private_ram(self) -> Ram:
        with self.model.lock:
            self.model.notice_writes(self.segment)
            ram = copy_into_ram(self.source)
            self.model.change_source(self.segment, ram)
            return ram

    def leave_ram(self) -> None:
        """To a restored module. Without room for a copy, it only stops writing there."""
        if isinstance(ram := self.source, Ram):
            ram.private = False
            if self.model.device.has_ram_for(self.size):
                self.move_to_private_ram()
