"""What spilling needs to know of torch's allocator on one device."""

from collections.abc import Callable
from typing import Protocol

from aimdo_core.base.interrupts import Result


class TensorMemory(Protocol):
    """A class that inherits from this is an allocator with no cache."""

    # It then keeps freed segments, and splits them for smaller tensors.
    caches_blocks: bool = False
    # Of the pages that large tensors may be made of, or 0: see native/allocator/tensor_pages.h.
    page_bytes: int = 0

    def is_vram(self, address: int) -> bool:
        """For a tensor's that is not in RAM in its stead."""
        return False

    def idle_bytes(self) -> int:
        return 0

    def past_cache(self, allocate: Callable[[], Result]) -> Result:
        """Its allocation gets no VRAM that torch has cached, and leaves none of its own there."""
        return allocate()

    def begin_spilling(self) -> None:
        return

    def end_spilling(self) -> None:
        return

    def scattered(self) -> list[range]:
        """The segments whose tensors keep much more VRAM than they use."""
        return []

    def has_graphs(self) -> bool:
        return False

    def is_exhaustion(self, error: RuntimeError) -> bool:
        return False
