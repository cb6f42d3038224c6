"""The bytes that offloaded tensors view: their source on the host, and leases on the device."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.device.device import lock
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.ram import Ram, copy_into_ram
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_tensors import bytes_versioned_with, view_like

from .lease import Acquire, Lease, SlotClosedError
from .model import Model
from .segment import Segment


class Weight:
    def __init__(self, model: Model, name: str, source: Source) -> None:
        self.model, self.name, self.size = model, name, source.size
        self.segment = Segment(name, source)
        self._acquire = model.device.library.aimdo_weight_acquire
        self._current_stream = model.device.current_stream
        model.add(self.segment)

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        segment, source = self.segment, self.source
        if source.takes_ram:
            source = Ram(copy_into_ram(source).host)
        twin = Weight(copy.deepcopy(self.model, memo), self.name, source)
        twin.segment.looked_up, twin.segment.packable = segment.looked_up, segment.packable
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
        if segment.source.version() != segment.seen_version:
            self.invalidate()
        while segment.offloaded:
            try:
                if slot := segment.slot:
                    return slot.lease(acquire or self._acquire, self._current_stream())
            except SlotClosedError:
                pass
            model.place()
        return None

    def note_work(self, rows: int) -> None:
        self.model.note_work(self.segment, rows)

    def temporary_copy(self) -> torch.UntypedStorage:
        """An ordinary copy on the device, for uses that a lease cannot serve."""
        self.model.count_bypass(self.size)
        return self.source.read().to(self.model.device.torch_device, copy=True).untyped_storage()

    def invalidate(self) -> None:
        self.model.invalidate(self.segment)

    # ---- On the host ----

    def load(self) -> Ram:
        """Brings it into RAM, from its file or its packed bytes."""
        with lock:
            return self.source if isinstance(self.source, Ram) else self._move_to_private_ram()

    def host_view(self, template: torch.Tensor) -> torch.Tensor:
        """The host bytes, seen as `template` sees the device's."""
        return view_like(template, self.source.read())

    def lend_storage(self) -> torch.UntypedStorage:
        """The host bytes, for a user who may write to them."""
        with lock:  # or it might be packed again before it is known to be lent
            host, lent = self.load().host, self.model.lent
            # A write through `.data` or numpy leaves no trace, so assume that one is coming.
            self.invalidate()
            storage = lent.get(id(self.segment))
            if storage is None or storage.data_ptr() != host.data_ptr():
                # A slice, so that moving it to shared memory or resizing it cannot free ours.
                storage = lent[id(self.segment)] = host.untyped_storage()[:]
            return storage

    def lend_host_view(self, template: torch.Tensor) -> torch.Tensor:
        storage = self.lend_storage()
        return view_like(template, bytes_versioned_with(self.source.read(), storage)).detach()

    def write(self, change: Callable[[torch.Tensor], object]) -> None:
        """Calls `change` with the host bytes, to write to them."""
        with lock:  # or it might be packed meanwhile
            host = self._own_ram().host
            self.model.forms.note_edit()
            self.invalidate()
            try:
                change(host)
            finally:
                self.invalidate()  # another thread may have prefetched it meanwhile

    def _own_ram(self) -> Ram:
        """A model on a GPU shares no memory with its checkpoint, nor with earlier state dicts."""
        ram = self.load()
        # What we lent should follow the write, but a mapped file (not resizable) must not.
        if id(self.segment) in self.model.lent and ram.host.untyped_storage().resizable():
            ram.private = True
        return ram if ram.private else self._move_to_private_ram()

    def _move_to_private_ram(self) -> Ram:
        ram = copy_into_ram(self.source)
        self.model.change_source(self.segment, ram)
        return ram
