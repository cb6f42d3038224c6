"""A copy of a weight's stored bytes in page-locked RAM, where kernels read the slices that miss."""

import ctypes
from concurrent.futures import Executor
from functools import partial

import torch

from aimdo_core.backend import native
from aimdo_core.base import background
from aimdo_core.base.sizes import MIB
from aimdo_core.device.device import Device
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

from .locked import Locked

PIECE_BYTES = 16 * MIB


class _Memory:
    """It is freed once no tensor views it."""

    def __init__(self, device: Device, source: Source) -> None:
        self.block = native.LockedBlock()
        free = partial(_release, device, "locked_block_free", self.block)
        background.after_collection(self, free)  # first, so that an interrupt cannot lose it
        size, is_only_a_copy = source.stored_bytes, not source.takes_ram
        device.library.aimdo_locked_block_create(
            device.handle, size, is_only_a_copy, ctypes.byref(self.block)
        )


def _release(device: Device, how: str, block: native.LockedBlock) -> None:
    device.library.call(how, device.handle, ctypes.byref(block))


class LockedCopy(Locked):
    """`host` may outlive it."""

    def __init__(self, device: Device, memory: _Memory, size: int) -> None:
        block = memory.block
        background.after_collection(self, partial(_release, device, "locked_block_unlock", block))
        self.host = in_plain_mode(host_bytes_at)(block.address, size, memory)
        self.address, self.size = block.on_device, block.locked_bytes
        self.is_drivers = not block.buffer

    def pieces(self, begin: int, size: int) -> list[tuple[int, int]]:
        return [(self.host.data_ptr() + begin, size)]

    def release(self) -> None:
        """As a lease, for a kernel that reads it in place."""


def lock_source(device: Device, source: Source, workers: Executor) -> LockedCopy | None:
    """None if a limit, the RAM or the driver refuses. A tensor is copied too, since it shares its
    end pages with others."""
    size = source.stored_bytes
    has_ram_for = device.system_has_ram_for if source.takes_ram else device.has_ram_for
    if size > device.lockable_bytes() or not has_ram_for(size):
        return None
    memory = _Memory(device, source)
    if not memory.block.on_device:
        return None
    locked = LockedCopy(device, memory, size)
    list(workers.map(partial(_fill, source, locked.host), range(0, size, PIECE_BYTES)))
    return locked


def _fill(source: Source, host: torch.Tensor, begin: int) -> None:
    size = min(PIECE_BYTES, len(host) - begin)
    source.read_stored(begin, size, host.data_ptr() + begin)
