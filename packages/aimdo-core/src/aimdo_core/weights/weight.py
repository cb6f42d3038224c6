"""The bytes that offloaded tensors view: their source on the host, and leases on the device."""

from __future__ import annotations

import copy
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import torch

from aimdo_core.backend.native import Access
from aimdo_core.base.errors import CaptureError, warn_once
from aimdo_core.base.interrupts import if_free, then_always
from aimdo_core.engine.deriving_policy import SmallerWhileShort
from aimdo_core.engine.lease import Lease, Unpacked, UnplacedError
from aimdo_core.engine.model import Model
from aimdo_core.engine.segment import Segment
from aimdo_core.engine.tickets import NO_TICKET, Ticket, Unpacking
from aimdo_core.experts.cached_stack import CachedStack
from aimdo_core.experts.table import slices_in
from aimdo_core.memory.watch import Watch
from aimdo_core.packing import format as packing
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.ram import Ram, copy_into_ram
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.internals import inference_mode
from aimdo_core.torch_compat.plain_tensors import bare, view_like

from .raw_access import RawAccess
from .shared_storage import KeptStorage, SharedStorage

_ANY, _ROWS = Access.ANY, Access.ROWS  # looking a member up is slow
Change = Callable[[torch.Tensor], object]


class State(Enum):
    """Where a weight's true bytes are, and what it may become next."""

    ON_HOST = auto()  # in its source. Next: SHARED, KEPT or GONE
    SHARED = auto()  # in device memory that others hold too. Next: ON_HOST, KEPT or GONE
    CAST = auto()  # the same, for a cast that may be undone. Next: SHARED, KEPT or GONE
    KEPT = auto()  # in ordinary device memory, for good
    GONE = auto()  # where they last were, for views that outlive `restore`. Next: KEPT


class Role(Enum):
    PARAMETER = auto()
    # These two get real memory while their layer runs: see materialising.py.
    BUFFER = auto()
    QUANTISED = auto()  # a parameter of a class of its own, or a tensor that belongs to one


PARAMETER = Role.PARAMETER  # looking a member up is slow


class Reader(Protocol):
    """It has put off reading a weight."""

    def keep(self) -> None:
        """That is about to change."""


class Recent:
    """The last few weights to gain some memory. Each new one has them give it up if they can, so
    that a loop over a model's parameters does not gather them all."""

    def __init__(self, give_up: Callable[[Weight], None]) -> None:
        self._give_up = give_up
        self._weights: deque[weakref.ref[Weight]] = deque(maxlen=8)

    def give_up(self) -> None:
        for reference in list(self._weights):
            if weight := reference():
                self._give_up(weight)

    def add(self, weight: Weight) -> None:
        self.give_up()
        self._weights.append(weakref.ref(weight))


class Weight:
    __slots__ = (
        "__weakref__", "_exposed", "cast_of", "handle", "is_pending", "model", "name", "raw",
        "readers", "role", "segment", "shared", "size", "state", "tried", "write_lock",
    )  # fmt: skip

    def __init__(
        self,
        model: Model,
        name: str,
        source: Source,
        role: Role = Role.PARAMETER,
        views: Sequence[torch.Tensor] = (),
        cast_of: torch.Tensor | None = None,
    ) -> None:
        """`views` show what its bytes are. Given `cast_of`, it must `share` its memory next."""
        self.model, self.name, self.size, self.role = model, name, source.size, role
        self.state, self.cast_of = State.ON_HOST if cast_of is None else State.CAST, cast_of
        self.shared: SharedStorage | None = None  # its true bytes, unless they are in its source
        self.segment = segment = Segment(name, source)
        if views:
            segment.packable = all(view.dtype in packing.DTYPES for view in views)
            segment.slices = slices_in(bare(views[0]), self.size)
        self.is_pending = False  # it stands for a loader's CPU tensor, and is not offloaded yet
        self.tried = False  # its layer has run with an ordinary copy, and did no harm to it
        # Held from the reading of bytes that are to be changed, until they are written back.
        self.write_lock = threading.RLock()
        self._exposed = False  # it is shared, or its bytes may be written without a trace
        self.raw = RawAccess()
        self.handle: torch.Tensor | None = None  # what torch.compile sees of it
        self.readers: weakref.WeakSet[Reader] | None = None
        if cast_of is None:
            self._join_model()

    def _join_model(self) -> None:
        self.model.add(self.segment)
        SmallerWhileShort.note_new(self.model, self.segment)

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        self.notice_raw_writes()
        source = self.source
        with inference_mode(False):
            if self.shared or source.takes_ram:
                values = self.read()
                source = Ram(values if self.packed and not self.shared else values.clone())
        duplicate = Weight(copy.deepcopy(self.model, memo), self.name, source, self.role)
        old, new = self.segment, duplicate.segment
        new.is_embedding, new.packable, new.slices = old.is_embedding, old.packable, old.slices
        return duplicate

    @property
    def source(self) -> Source:
        return self.segment.source

    @property
    def offloaded(self) -> bool:
        return self.state in (State.ON_HOST, State.SHARED)

    @property
    def kept(self) -> torch.UntypedStorage | None:
        return self.shared.storage if self.shared and self.state is State.KEPT else None

    @property
    def packed(self) -> bool:
        return bool(self.source.unpack)

    @property
    def is_in_ram(self) -> bool:
        """As it is, so that its bytes can be handed out."""
        return isinstance(self.source, Ram)

    @property
    def is_exposed(self) -> bool:
        return self._exposed

    # ---- Changes of state ----

    def add_reader(self, reader: Reader) -> None:
        self.readers = weakref.WeakSet() if self.readers is None else self.readers
        self.readers.add(reader)

    def _before_change(self) -> None:
        while self.readers:
            self.readers.pop().keep()

    def share(self, shared: SharedStorage) -> None:
        self._before_change()
        if is_lasting := self.state is not State.CAST:
            recently_shared.add(self)
        with self.write_lock:
            self.shared, self._exposed = shared, True
            self.state = State.SHARED if self.state is State.ON_HOST else self.state
        if is_lasting:
            self.model.device.library.aimdo_hazard_revoke()

    def hand_over(self) -> torch.UntypedStorage:
        """Its bytes on the device, for code that may keep them, and use them at any time."""
        self.settle()
        with self.write_lock:
            shared = self.shared or SharedStorage(self.temporary_copy(), 0, self.size)
            # A slice, which counts as a holder of that memory from now on.
            storage: torch.UntypedStorage = shared.storage[:]
            self.share(shared)
            return storage

    def try_to_unshare(self) -> None:
        """Waits for no lock, since the caller may hold another model's."""
        if self.shared and not self.model.device.is_capturing():
            self.settle()
            self._if_free(self._unshare)

    def _if_free(self, action: Callable[[], None]) -> None:
        if_free(self.write_lock, lambda: self.model.when_free(action))

    def _unshare(self) -> None:
        if (shared := self.shared) and not shared.is_shared():
            self.model.device.wait()  # its last holder may have written on any stream
            self._write_at_home(lambda host: host.copy_(shared.bytes()), (0, self.size))
            self.shared = None
            self.state = State.ON_HOST if self.state is State.SHARED else self.state

    def settle(self) -> None:
        """Makes a passing cast a weight like any other. It must come before any write."""
        if self.state is State.CAST:
            self.model.add(self.segment)
            self.state, self.cast_of = State.SHARED, None

    def keep_on_device(self, storage: torch.UntypedStorage) -> None:
        """In that memory, which holds its bytes."""
        self.refuse_capture("give memory of its own to")
        self._before_change()
        with self.write_lock:
            self.shared, self._exposed = KeptStorage(storage), True
            self.state, self.cast_of = State.KEPT, None
        self.model.remove(self.segment)

    def remove(self) -> None:
        self.state, self.cast_of = State.KEPT if self.state is State.KEPT else State.GONE, None
        self.model.remove(self.segment)

    def move_to(self, model: Model, name: str) -> None:
        """On the same device, unless it is pending."""
        self.model.remove(self.segment)
        self.model, self.name, self.segment.name = model, name, name
        self.is_pending = False
        self._join_model()

    # ---- On the device ----

    def try_lease(self, access: Access = Access.ANY) -> Lease | None:
        """None if there is no room just now, or if it is no longer offloaded."""
        model, segment = self.model, self.segment
        segment.uses += 1
        model.uses_left -= 1
        if model.uses_left < 0:
            model.next_pass()
        if (model.device.recording or self._exposed) and (shared := self._before_read()):
            return shared
        if segment.source.version() != segment.seen_version:
            model.invalidate(segment)
        if access is _ROWS and not (segment.is_embedding or segment.cached):
            access = _ANY
        slot = segment.slot
        if not access and slot and (pin := slot.pin) and (address := pin(slot.pointer)):
            return slot if address == slot.address else slot.pinned_at(address)
        while segment.in_model:
            try:
                return model.store_of(segment).lease(segment, access)
            except UnplacedError:
                pass
            model.placer.place()
        return None

    def route(self, *, dense: bool, index: int | None = None) -> CachedStack | None:
        """In place of a lease, for reading some of its slices: nearly all if `dense`, or only the
        one at `index`. None if it is to be leased whole."""
        model, segment = self.model, self.segment
        if not (model.experts.holds(segment) or self.shared or model.holds_lock()):
            if segment.source.rows not in (None, segment.slices):
                model.packing.note_stack(segment)
            model.experts.take(segment, dense=dense)
        if not (cached := segment.cached):
            return None
        cached.read_sparsely |= not dense
        # A loop over its slices is one use.
        model.uses_left -= index is None or index < cached.last_slice
        cached.last_slice = segment.slices if index is None else index
        if model.uses_left < 0:
            model.next_pass()
        if (model.device.recording or self._exposed) and self._before_read():
            return None
        if segment.source.version() != segment.seen_version:
            model.invalidate(segment)
        return segment.cached

    def ticket(self, lease: Lease, plain: torch.Tensor) -> Ticket:
        """For reading it there again without a lease, in this thread's turn."""
        model, slot, begin = self.model, self.segment.slot, lease.address
        if not slot:
            return NO_TICKET
        library, source, unpacking = model.device.library, slot.source, None
        if isinstance(source, PackedSource) and isinstance(lease, Unpacked):
            begin = lease.stored_at
            launch = source.packed.prepare(begin, lease.address, lease.stream)
            unpacking = Unpacking(launch, lease.stream, lease.workspace[:2])
        epoch = library.aimdo_weight_ticket(slot.handle, begin)
        if not epoch or self._exposed or model.segments.learning:
            return NO_TICKET
        model.has_tickets = True
        end = begin + source.resident_bytes
        return library.hazard, epoch, begin, end, model, plain, plain.requires_grad, unpacking

    def _before_read(self) -> SharedStorage | None:
        device = self.model.device
        if (recording := device.recording) and device.captures_this_stream():
            recording.note_weight(self)
            return self.shared
        return self.catch_up()

    def catch_up(self) -> SharedStorage | None:
        """With what others may have done to its bytes. Returns the memory that it still shares."""
        if self.state is State.CAST:
            return self.shared
        if self._exposed:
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
                    "the program holds the raw memory of some weights, as an array or a storage, "
                    "so they are uploaded at every use. Copy what you need to keep, and drop the "
                    "rest."
                )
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
        self.model.segments.note_work(self.segment, rows)

    def temporary_copy(self, begin: int = 0, end: int | None = None) -> torch.UntypedStorage:
        """An ordinary copy on the device, for uses that a lease cannot serve."""
        self.refuse_capture("write to or copy")
        with inference_mode(False):
            values = self.read()[begin:end]
            if begin:  # the driver rejects a copy that starts in page-locked memory and runs out
                values = values.clone()
            self.model.count_bypass(len(values))
            return values.to(self.model.device.torch_device, copy=True).untyped_storage()

    # ---- Writes that leave no trace ----

    def expose(self) -> None:
        self._before_change()
        self._exposed = True
        self.model.device.library.aimdo_hazard_revoke()

    def add_watch(self, watch: Watch) -> None:
        with self.write_lock:
            self.raw.watches.append(watch)
            self.expose()

    def notice_raw_writes(self) -> None:
        if self.raw.watches or self.raw.view_is_unseen:
            with self.write_lock:
                whole = (0, self.size)
                self.raw.pass_on(self.model, self.segment, lambda change: self.write(change, whole))

    def notice_raw_writes_if_free(self) -> None:
        self._if_free(self.notice_raw_writes)

    def _refill_home(self) -> None:
        if lease := self.try_lease(Access.HOME):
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

    def write(self, change: Change, *spans: tuple[int, int]) -> None:
        """Calls `change` with all of the host bytes, to write to those within `spans`."""
        self.refuse_capture("write to")
        self._before_change()
        self.settle()
        with self.write_lock:
            self.notice_raw_writes()
            if shared := self.shared:
                values = self.read()
                change(values)
                for begin, end in spans:
                    shared.bytes()[begin:end] = values[begin:end]
                return
            self._write_at_home(change, *spans)
            self.raw.after_write(self._refill_home)

    def _write_at_home(self, change: Change, *spans: tuple[int, int]) -> None:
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

    def make_writable(self) -> None:
        """For kernels, through a lease. Needs the model's lock."""
        self._before_change()
        self.model.packing.note_edit()
        self.model.make_writable(self.segment)
        self.raw.after_write(self._refill_home)

    def move_to_private_ram(self) -> Ram:
        with self.model.lock:
            self.model.notice_writes(self.segment)
            ram = copy_into_ram(self.source)
            self.model.packing.note_edit()
            self.model.change_source(self.segment, ram)
            return ram

    def leave_ram(self) -> None:
        """To a restored module. Without room for a copy, it only stops writing there."""
        if isinstance(ram := self.source, Ram):
            ram.private = False
            if self.model.device.system_has_ram_for(self.size):
                self.move_to_private_ram()


recently_shared = Recent(Weight.try_to_unshare)
