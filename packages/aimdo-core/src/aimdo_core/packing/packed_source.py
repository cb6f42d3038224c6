"""A weight's bytes, packed in RAM."""

import contextlib
import copy

import torch

from aimdo_core.base.errors import UsageError
from aimdo_core.device.device import Device
from aimdo_core.device.registry import check_not_forked
from aimdo_core.sources.ram import copy_into_ram
from aimdo_core.sources.source import Location, Source
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import bytes_of

from .unpacking import Packed


class PackedSource(Source):
    def __init__(self, packed: Packed, original: Source, device: Device) -> None:
        self.size, self.misalignment = original.size, original.misalignment
        self.unpack, self.workspace_bytes = packed.unpack, packed.unpacked_bytes
        self.packed, self._device = packed, device
        self.rows: int = packed.rows
        self.origin = original.origin if original.takes_ram else original

    @property
    def stored_bytes(self) -> int:
        return self.rows * self.packed.shape.size

    def locate(self) -> Location:
        return Location(self.packed.data.data_ptr(), page_locked=self.in_driver_memory)

    def held_in(self, host: torch.Tensor) -> Source:
        moved = copy.copy(self)
        moved.packed, moved.in_driver_memory = copy.copy(self.packed), False
        moved.packed.data = host
        return moved

    @in_plain_mode
    def read(self) -> torch.Tensor:
        """By way of the device, which is many times faster, if it will serve."""
        skew = self._device.runtime.skew_for(self.misalignment)
        storage = torch.UntypedStorage(skew + self.size, device="cpu")  # type: ignore[no-untyped-call]
        host = bytes_of(storage[skew:] if skew else storage)
        with contextlib.suppress(RuntimeError, UsageError):
            check_not_forked()
            return host.copy_(self.packed.unpacked_on(self._device)[: self.size])
        if self.in_driver_memory:
            check_not_forked()
        return host.copy_(self.packed.unpacked_on_host()[: self.size])

    def raw(self) -> Source:
        """One that came from a file goes back to it."""
        return self.origin or copy_into_ram(self)
