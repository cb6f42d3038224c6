"""A stack's stored bytes where the device can read them: in a copy, or in the file's own pages."""

from abc import ABC, abstractmethod
from collections.abc import Iterable


class Locked(ABC):
    """It stays locked as long as anything refers to it, and then until the device has done."""

    # For kernels: that of its first byte, or else minus that of a table of its tiles' addresses.
    address: int
    size: int  # of what is locked
    in_service = True  # it has its weight's bytes

    @abstractmethod
    def pieces(self, begin: int, size: int) -> Iterable[tuple[int, int]]:
        """The host's address and the size of each, for those bytes."""

    def may_be_read(self, *, queued: bool = False) -> bool:
        """Ask again once the reading is `queued`. If it then may not, that may get other bytes."""
        return self.in_service

    def was_read_in_time(self) -> bool:
        """After that refusal, once the device has done: whether it got the right bytes anyway."""
        return True
