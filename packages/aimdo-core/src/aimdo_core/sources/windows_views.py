"""Which file an address lies in, on Windows. It does not tell where in the file a view begins."""

import ctypes
import os
import sys
from contextlib import suppress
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


def _path_of(name: str) -> bytes:
    r"""From the kernel's own name for a file: \Device\HarddiskVolume3\a.bin, or \??\C:\a.bin."""
    below_root = name[3:] if name.startswith("\\??\\") else rf"\GLOBALROOT{name}"
    return os.fsencode(os.path.realpath(rf"\\?{below_root}"))


def guess_range(storage: torch.UntypedStorage) -> MappedRange | None:
    """As if the view began where its file does, which is how libraries map them."""
    if sys.platform == "win32" and storage.device.type == "cpu" and not storage.resizable():
        kernel, address = ctypes.windll.kernel32, c_void_p(storage.data_ptr())
        region, name = _Region(), ctypes.create_unicode_buffer(LONGEST_PATH)
        this_process = c_void_p(-1)
        if kernel.K32GetMappedFileNameW(this_process, address, name, LONGEST_PATH):
            kernel.VirtualQuery(address, ctypes.byref(region), c_size_t(ctypes.sizeof(region)))
            end = storage.data_ptr() + storage.nbytes()
            shared = region.view_access == PAGE_READWRITE
            with suppress(OSError):
                return MappedRange(region.view_begin, end, 0, _path_of(name.value), shared)
    return None
