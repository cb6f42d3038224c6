"""Which file an address lies in, on Windows. It does not tell where in the file a view begins."""

import ctypes
import os
import sys
from ctypes import c_size_t, c_uint32, c_void_p

import torch

from .address_space import MappedRange

PAGE_READWRITE = 4
LONGEST_PATH = 32768


class _Region(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        ("begin", c_size_t),
        ("view_begin", c_size_t),
        ("view_access", c_uint32),
        ("size", c_size_t),
        ("state_access_and_kind", c_uint32 * 3),
    )


def guess_range(storage: torch.UntypedStorage) -> MappedRange | None:
    """As if the view began where its file does, which is how libraries map them."""
    if sys.platform == "win32" and storage.device.type == "cpu" and not storage.resizable():
        kernel, address = ctypes.windll.kernel32, c_void_p(storage.data_ptr())
        region, name = _Region(), ctypes.create_unicode_buffer(LONGEST_PATH)
        this_process = c_void_p(-1)
        if kernel.K32GetMappedFileNameW(this_process, address, name, LONGEST_PATH):
            kernel.VirtualQuery(address, ctypes.byref(region), c_size_t(ctypes.sizeof(region)))
            # The name is the kernel's own, such as \Device\HarddiskVolume3\model.bin.
            path = os.path.realpath(rf"\\?\GLOBALROOT{name.value}")
            end, shared = (
                storage.data_ptr() + storage.nbytes(),
                region.view_access == PAGE_READWRITE,
            )
            return MappedRange(region.view_begin, end, 0, os.fsencode(path), shared)
    return None
