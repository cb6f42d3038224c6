"""One span of bytes that parameters view: its host copy, and leases on its device copy."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from aimdo_core.backend.native import CLOSED, FILE_FAILED
from aimdo_core.device.device import lock
from aimdo_core.sources.extent import Extent
from aimdo_core.torch_compat.plain_tensors import bytes_versioned_with, view_like

if TYPE_CHECKING:
    from aimdo_core.packing.widening import Packed

    from .model import Model
    from .placement import Placement

# Below this many rows a product takes as long as reading its weight: GPUs do a few hundred
# operations in the time that they read a byte.
MEMORY_BOUND_ROWS = 200
CPU_ALIGNMENT = 64

# The address, the native handle, the stream, and the placement, which is there to be kept alive.
# A packed weight has no handle, and the room that it was widened into in place of a placement.
Lease = tuple[int, int, int, Any]


def skew(host_address: int, device: torch.device) -> int:
    """Kernels' last bits depend on alignment. `.to(a GPU)` aligns, but `.to("cpu")` leaves a
    tensor where it is, such as at an odd place in a mapped checkpoint."""
    return host_address % CPU_ALIGNMENT if device.type == "cpu" else 0


class Weight:
    def __init__(self, model: Model, name: str, source: torch.Tensor | Extent) -> None:
        """A tensor as the `source` is flat uint8, and covers its whole storage."""
        self.model = model
        self.name = name
        # While it is read from a file or is packed, the host copy is empty.
        self.packed: Packed | None = None
        self.packable = False  # it is bfloat16, and has not been found unfit
        self.extent = source if isinstance(source, Extent) else None
        self.host = host = torch.empty(0, device="cpu") if isinstance(source, Extent) else source
        self.size = self.extent.size if self.extent else host.numel()
        self.page_locked = host.is_pinned()
        self.offloaded = True
        self.private = False  # nothing that the user had before offloading shares the host copy
        self.work = 0.0  # relative compute time in the model's first pass
        self.looked_up = False  # it is an embedding table, of which only rows have been read
        self.uses = 0  # since the model last counted them
        self.heat = 0.0  # the uses before that, fading
        self.handle: torch.Tensor | None = None  # stands for it in compiled graphs
        self.index = self.offset = 0  # in its placement
        self.slot: tuple[Placement, int, Packed | None] | None = None
        self._skew = skew(host.data_ptr(), model.device.torch_device)
        self._version = host._version
        self._library = library = model.device.library
        self._acquire, self._release = library.aimdo_weight_acquire, library.aimdo_weight_release
        self._current_stream = model.device.current_stream
        model.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        with torch.inference_mode(False):
            source = self.extent or (self.read() if self.packed else self.host.clone())
            twin = Weight(copy.deepcopy(self.model, memo), self.name, source)
        twin.looked_up, twin.packable = self.looked_up, self.packable
        return twin

    @property
    def is_in_ram(self) -> bool:
        """As it is, so that the host copy can be handed out."""
        return not (self.extent or self.packed)

    @property
    def stored_bytes(self) -> int:
        """What crosses the bus, and stays on the device."""
        return len(self.packed.data) if self.packed else self.size

    @property
    def footprint(self) -> int:
        """That, plus what it starts past an aligned address on the device."""
        return self.stored_bytes + (0 if self.packed else self._skew)

    def try_lease(self, acquire: Callable[[int, int], int] | None = None) -> Lease | None:
        """None if there is no room just now, or if it is no longer offloaded."""
        model = self.model
        self.uses += 1
        model.uses_left -= 1
        if model.uses_left < 0:
            model.lap()
        if self.host._version != self._version:
            self.invalidate()
        stream = self._current_stream()
        while self.offloaded:
            slot = self.slot
            packed = slot[2] if slot else None
            # First, so that nothing is pinned while weights give way to it.
            room = packed and model.device.rooms.take(stream, self._skew + packed.room_bytes)
            address = (acquire or self._acquire)(slot[1], stream) if slot else CLOSED
            if slot and address > 0:
                if not (packed and room):
                    return address, slot[1], stream, slot[0]
                packed.widen(address, room.address + self._skew, stream)
                self._library.check(self._release(slot[1], address, stream))
                return room.address + self._skew, 0, stream, room
            if address == FILE_FAILED and self.extent:
                raise self.extent.failure()
            if address != CLOSED:
                self._library.check(address)
                break
            model.place()
        return None

    def release(self, lease: Lease) -> None:
        if not lease[1]:
            self.model.device.rooms.give_back(lease[2], lease[3])
        elif status := self._release(lease[1], lease[0], lease[2]):
            raise self._library.error(status)

    def note_work(self, rows: int) -> None:
        """Records a use in which the weight is applied to that many vectors."""
        if not self.work:
            self.model.note_first_use(self)
        self.work += self.work_for(rows)

    def work_for(self, rows: int) -> int:
        return self.size * max(rows, MEMORY_BOUND_ROWS)

    def temporary_copy(self) -> torch.UntypedStorage:
        """An ordinary copy on the device, for uses that a lease cannot serve."""
        self.model.count_bypass(self.size)
        return self.read().to(self.model.device.torch_device, copy=True).untyped_storage()

    def read(self) -> torch.Tensor:
        """The host copy, or a passing copy of what is packed or in the file."""
        host, extent, packed = self.host, self.extent, self.packed
        if packed:
            return packed.unpack(self.size, self.model.device, self._skew)
        if not extent and not len(host):  # another thread is changing its form
            with lock:
                return self.read()
        with torch.inference_mode(False):
            return extent.read() if extent else host

    def load(self) -> None:
        """Gives it a host copy in place of its file or its packed bytes."""
        with lock:
            if not self.is_in_ram:
                self._replace_host(self.read())

    def take_packed(self, packed: Packed | None) -> None:
        """Needs the lock, and its model not to be placed. None means that it would not shrink."""
        if packed:
            self._set_form(torch.empty(0, device="cpu"), None, packed)
        self.packable = bool(packed)

    def drop_packed(self) -> None:
        """Likewise. One that came from a file goes back to it."""
        origin = self.packed.origin if self.packed else None
        self._set_form(self.host if origin else self.read(), origin, None)

    def _set_form(self, host: torch.Tensor, extent: Extent | None, packed: Packed | None) -> None:
        version = host._version
        self.host, self.extent, self.packed, self._version = host, extent, packed, version
        self.page_locked, self.private = False, not extent

    def host_view(self, template: torch.Tensor) -> torch.Tensor:
        """The host bytes, seen as `template` sees the device's."""
        return view_like(template, self.read())

    def lend_storage(self) -> torch.UntypedStorage:
        """The host bytes, for a user who may write to them."""
        with lock:  # or it might be packed again before it is known to be lent
            self.load()
            # A write through `.data` or numpy leaves no trace, so assume that one is coming.
            self.invalidate()
            storage = self.model.lent.get(id(self))
            if storage is None or storage.data_ptr() != self.host.data_ptr():
                # A slice, so that moving it to shared memory or resizing it cannot free ours.
                storage = self.model.lent[id(self)] = self.host.untyped_storage()[:]
            return storage

    def lend_host_view(self, template: torch.Tensor) -> torch.Tensor:
        storage = self.lend_storage()
        return view_like(template, bytes_versioned_with(self.host, storage)).detach()

    def invalidate(self) -> None:
        self._version = self.host._version
        slot = self.slot
        if slot:
            self._library.check(self._library.aimdo_weight_invalidate(slot[1]))

    def write(self, change: Callable[[], object]) -> None:
        """Calls `change`, which writes to the host copy."""
        with lock:  # or it might be packed meanwhile
            self.load()
            if not self.private:
                self._make_private()
            if self.model.packing:
                self.model.packing.note_edit()
            self.invalidate()
            try:
                change()
            finally:
                self.invalidate()  # another thread may have prefetched it meanwhile

    def _make_private(self) -> None:
        """A model on a GPU shares no memory with its checkpoint, nor with earlier state dicts."""
        # What we lent should follow the write, but a mapped file (not resizable) must not.
        if not (id(self) in self.model.lent and self.host.untyped_storage().resizable()):
            with torch.inference_mode(False):
                self._replace_host(self.host.clone())
        self.private = True

    def _replace_host(self, host: torch.Tensor) -> None:
        with lock:
            self.model.begin_edit()
            self._set_form(host, None, None)
