"""Host tensors in huge pages, which are several times faster to fill and to page-lock."""

import torch

from aimdo_core.backend.native import Library
from aimdo_core.base import background
from aimdo_core.base.sizes import MIB
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

HUGE_PAGE_BYTES = 2 * MIB


class _Owner:
    """Frees the memory when it is collected."""


def bytes_in_huge_pages(library: Library, size: int, *, blank: bool = False) -> torch.Tensor:
    """If it is `blank`, each page takes RAM only once it is written to."""
    owner, handle = _Owner(), library.create("host_buffer_create", size)
    background.at_collection(owner, library.aimdo_host_buffer_destroy, handle)
    if blank:
        library.call("host_buffer_commit", handle)
    else:
        library.call("host_buffer_grow", handle, size, 0)
    return host_bytes_at(library.aimdo_host_buffer_address(handle), size, owner)
