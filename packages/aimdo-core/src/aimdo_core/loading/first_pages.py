"""Keeps a loader from reading its files just by making tensors of them.

safetensors gives each tensor's mapped bytes to `torch.asarray`, which looks at the first. Linux
then reads all around that page: up to megabytes for each tensor, which short RAM cannot keep. Asked
for a page beforehand, it reads only that.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.base.sizes import KIB

# Biases and the like are copied out of their file, so all of their pages are wanted.
SMALL_BYTES = 64 * KIB


def loader_patches(is_loading: Callable[[], bool]) -> list[Patch]:
    if sys.platform != "linux":
        return []
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def get_item(stock: Any, storage: torch.UntypedStorage, index: object) -> Any:
        if index == 0 and is_loading() and storage.device.type == "cpu":
            address, size = storage.data_ptr(), storage.nbytes()
            lead = address % mmap.PAGESIZE
            advise(address - lead, lead + (size if size <= SMALL_BYTES else 1), mmap.MADV_WILLNEED)
        return stock(storage, index)

    return [Patch("torch.storage:UntypedStorage.__getitem__", get_item)]
