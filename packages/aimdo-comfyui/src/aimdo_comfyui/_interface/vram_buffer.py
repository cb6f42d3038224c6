"""Scratch memory on the device."""

from __future__ import annotations

from typing import Any

from aimdo_comfyui import _session
from aimdo_comfyui._session import Failure, failing_plainly
from aimdo_core.memory.device_buffer import DeviceBuffer

__getattr__ = _session.module_attribute


class VRAMBuffer:
    @failing_plainly
    def __init__(self, max_size: int, device: int) -> None:
        self.device, self.max_size = device, max_size
        context = _session.device(device)
        self._buffer = DeviceBuffer(int(max_size), context)
        self.base_addr, self._torch_device = self._buffer.address, context.torch_device
        _session.add_memory(self)

    def _contains(self, address: int) -> bool:
        return 0 <= address - self.base_addr < self._buffer.backed_bytes

    def _export(self, storage: Any) -> None:
        storage._aimdo_owner = self._buffer  # or collection would unmap it

    @failing_plainly
    def get(self, size: int, offset: int = 0) -> tuple[VRAMBuffer, int, int]:
        if size < 0 or offset < 0:
            raise Failure(f"{size} bytes at {offset} are not a span of a buffer")
        self._buffer.grow(offset + size)
        return self, self.base_addr + offset, size

    def size(self) -> int:
        return self._buffer.backed_bytes
