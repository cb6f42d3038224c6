"""Host memory that grows in place, and whose spans can be page-locked."""

import bisect
import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from aimdo_core.backend.native import CAPTURING, Library
from aimdo_core.base import background
from aimdo_core.base.errors import BackendError, UsageError
from aimdo_core.device.registry import open_devices


def _unlock(library: Library, addresses: Sequence[int]) -> int:
    """Returns how many of them were locked."""
    devices = open_devices() if addresses else []
    for device in devices:  # queued copies may still read them
        device.wait()
    unlocked = 0
    for address in addresses if devices else ():
        status = library.aimdo_host_unlock(devices[0].handle, address)
        if status == CAPTURING:
            raise library.error(status)
        unlocked += status == 0
    return unlocked


@dataclass(eq=False)
class Export:
    """Keeps the first bytes of a buffer in RAM, even if it is truncated or dropped meanwhile."""

    buffer: "HostBuffer"
    address: int
    size: int
    awaited: bool = False


class HostBuffer:
    def __init__(self, library: Library, capacity: int, ahead_bytes: int) -> None:
        self.size = 0
        self.library, self._capacity, self._ahead_bytes = library, capacity, ahead_bytes
        self._handle = self._base = 0  # until it first grows, since most never do
        self._starts: list[int] = []  # of the extensions
        self._locked: dict[int, int] = {}  # where each span that we locked starts and ends
        self._exports = weakref.WeakSet[Export]()
        self._lock = threading.RLock()

    @property
    def address(self) -> int:
        return self._base if self.size else 0

    def extend(self, size: int, *, locked: bool) -> int:
        """Returns the address of the new bytes."""
        with self._lock:
            start, library = self.size, self.library
            if not 0 <= size <= self._capacity - start:
                raise UsageError(
                    f"a buffer of {start} bytes, and at most {self._capacity}, cannot gain {size}"
                )
            if not size:
                return self.address and self.address + start
            if not self._handle:
                self._reserve()
            library.call("host_buffer_grow", self._handle, start + size, self._ahead_bytes)
            if locked:
                self._lock_span(start, size)
            self._starts.append(start)
            self.size += size
            return self._base + start

    def retract(self) -> None:
        """Undoes the last extension, but keeps its RAM and its bytes for the next."""
        with self._lock:
            if self._starts:
                self._cut(self._starts[-1], callers_too=True)

    def truncate(self, size: int, *, callers_too: bool) -> None:
        """Unlocks what we locked beyond `size`, and optionally what the caller did."""
        with self._lock:
            self.check_span(0, size)
            self._cut(size, callers_too=callers_too)
            if self._handle:
                self._give_back_ram()

    def export(self) -> Export:
        with self._lock:
            self._exports.add(export := Export(self, self.address, self.size))
            return export

    def lock(self, offset: int, size: int) -> None:
        with self._lock:
            self.check_span(offset, size)
            if size:
                self._lock_span(offset, size)

    def unlock(self, offset: int) -> None:
        with self._lock:
            self.check_span(offset, 1)
            if not _unlock(self.library, [self._base + offset]):
                raise UsageError(f"no page lock could be released at {offset}: give its start")
            self._locked.pop(offset, None)

    def check_span(self, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise UsageError(
                f"{size} bytes at {offset} lie outside a buffer of {self.size}: extend it first"
            )

    @contextlib.contextmanager
    def pieces(self, offset: int, size: int) -> Iterator[list[tuple[int, int]]]:
        """Holds a span in place, cut wherever a page lock may end: no copy may cross one."""
        with self._lock:
            self.check_span(offset, size)
            end = offset + size
            first, last = (bisect.bisect(self._starts, at) for at in (offset, end))
            ours = (at for span in self._locked.items() for at in span if offset < at < end)
            yield list(pairwise(sorted({offset, *self._starts[first:last], *ours, end})))

    def _give_back_ram(self) -> None:
        size = self.size
        longest = max(self._exports, key=lambda export: export.size, default=None)
        if longest and longest.size > size:
            size = longest.size
            if not longest.awaited:
                longest.awaited = True
                background.after_collection(longest, self._give_back_ram_later)
        self.library.call("host_buffer_shrink", self._handle, size)

    def _give_back_ram_later(self) -> None:
        if not self._lock.acquire(blocking=False):  # a task may not wait for it
            raise UsageError("the buffer is in use")  # so that the task runs again
        try:
            self._give_back_ram()
        finally:
            self._lock.release()

    def _reserve(self) -> None:
        library, starts, locked = self.library, self._starts, self._locked
        self._handle = handle = library.create("host_buffer_create", self._capacity)
        self._base = base = library.aimdo_host_buffer_address(handle)

        def destroy() -> None:
            # Callers lock extensions themselves too, and only trying can tell.
            _unlock(library, [base + start for start in {*starts, *locked}])
            library.aimdo_host_buffer_destroy(handle)

        background.after_collection(self, destroy)

    def _lock_span(self, offset: int, size: int) -> None:
        devices, library = open_devices(), self.library
        if not devices:
            raise BackendError("page-locking needs a GPU: attach one first")
        library.call("host_lock", devices[0].handle, self._base + offset, size)
        self._locked[offset] = offset + size

    def _cut(self, size: int, *, callers_too: bool) -> None:
        first = bisect.bisect_left(self._starts, size)
        starts = {start for start, end in self._locked.items() if end > size}
        theirs = {size, *self._starts[first:]} if callers_too and size < self.size else set()
        _unlock(self.library, [self._base + start for start in starts | theirs])
        for start in starts:
            del self._locked[start]
        del self._starts[first:]
        self.size = size
