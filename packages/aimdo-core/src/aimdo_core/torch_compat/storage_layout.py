"""The two places where aimdo reaches torch's C++, for want of anything in Python."""

import ctypes
import os
from functools import cache

import torch

from . import internals

_WORD_BYTES = 8
_PROBE_BYTES = 4096
# In a StorageImpl, the size follows the address, its deleter, the deleter's context and the device.
_WORDS_TO_SIZE = 4


@cache
def _data_pointer_offset() -> int:
    probe = torch.UntypedStorage(_PROBE_BYTES, device="cpu")  # type: ignore[no-untyped-call]
    words = (ctypes.c_uint64 * (2 * _WORDS_TO_SIZE)).from_address(internals.storage_identity(probe))
    for at in range(_WORDS_TO_SIZE):
        if (words[at], words[at + _WORDS_TO_SIZE]) == (probe.data_ptr(), _PROBE_BYTES):
            return at * _WORD_BYTES
    raise internals.unsupported(["the layout of c10::StorageImpl"])


def data_pointer_at(storage: torch.UntypedStorage) -> int:
    """Where it keeps its c10::DataPtr."""
    return internals.storage_identity(storage) + _data_pointer_offset()


def address_of(storage: torch.UntypedStorage) -> int:
    """`data_ptr` would count as a write, and make the address known."""
    return ctypes.c_uint64.from_address(data_pointer_at(storage)).value


def key_setter() -> ctypes.c_void_p:
    """The function that turns a dispatch key on for the calling thread."""
    _data_pointer_offset()  # so that a torch which differs says so now, and not within a pass
    name, symbol = internals.KEY_SETTERS[os.name]
    # It is loaded, so its name is enough wherever the package keeps it.
    library = ctypes.CDLL(name)
    if not hasattr(library, symbol):
        raise internals.unsupported(["c10::impl::tls_set_dispatch_key_included"])
    return ctypes.cast(library[symbol], ctypes.c_void_p)
