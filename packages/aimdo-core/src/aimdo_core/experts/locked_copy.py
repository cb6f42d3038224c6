"""A weight's stored bytes in page-locked RAM, where kernels read the slices that miss."""

import ctypes
import mmap
from concurrent.futures import Executor
from functools import partial

import torch

from aimdo_core.backend import native
from aimdo_core.base import background
from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.sizes import MIB, round_up
from aimdo_core.device.device import Device
from aimdo_core.memory.huge_pages import bytes_in_huge_pages
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_mode import in_plain_mode

PIECE_BYTES = 16 * MIB


class LockedCopy:
    """It lasts as long as anything refers to it, and then until the device has done with it."""

    def __init__(self, device: Device, host: torch.Tensor) -> None:
        """`host` has pages of its own. The address is 0 if they cannot be locked."""
        library, self.host, self.size = device.library, host, round_up(len(host), mmap.PAGESIZE)
        self.in_service = True  # it has its weight's bytes
        size, found = self.size, native.HostMapping()

        def unlock() -> None:
            if found.locked:
                library.call("host_unmap", device.handle, host.data_ptr(), size)

        background.after_collection(self, unlock)  # first, so that an interrupt cannot lose it
        library.aimdo_host_map(device.handle, host.data_ptr(), size, ctypes.byref(found))
        self.address: int = found.address

    def release(self) -> None:
        """As a lease, for a kernel that reads it in place."""


def lock_source(device: Device, source: Source, workers: Executor) -> LockedCopy | None:
    """None if the limit, the RAM or the driver refuses.

    It is a copy, unless it is packed. A tensor shares its end pages with others, a stack that was
    joined from a file lies in pieces, and reads over the bus need huge pages to be quick.
    """
    library, size = device.library, source.stored_bytes
    if size > device.lockable_bytes():
        return None
    if isinstance(source, PackedSource):
        host = source.packed.data
    elif not device.has_ram_for(size):
        return None
    else:
        try:
            host = in_plain_mode(bytes_in_huge_pages)(library, size)
        except ExhaustedError:
            return None
        list(workers.map(partial(_fill, source, host), range(0, size, PIECE_BYTES)))
    locked = LockedCopy(device, host)
    return locked if locked.address else None


def _fill(source: Source, host: torch.Tensor, begin: int) -> None:
    size = min(PIECE_BYTES, len(host) - begin)
    source.read_stored(begin, size, host.data_ptr() + begin)
