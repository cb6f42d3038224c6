"""Gives the system back the RAM that allocators keep after a loader's tensors are freed."""

import ctypes
import platform
import sys
from contextlib import suppress

import torch

WINDOWS_ADDRESS_SPACE_BYTES = 1 << 47


def trim_heap() -> None:
    """glibc keeps freed tensors of up to 32 MiB, which came to two thirds of a mixture's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def give_back_freed_ram() -> None:
    """On Windows, torch's mimalloc keeps the tensors that were freed last, however large, until
    others are freed. torch exports no way to purge them, but mimalloc does before it refuses."""
    trim_heap()
    if sys.platform == "win32":
        with suppress(RuntimeError):
            torch.UntypedStorage(WINDOWS_ADDRESS_SPACE_BYTES)
