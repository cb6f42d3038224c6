"""The leases that outlast an operation, because raw pointers to them are about."""

import threading

from aimdo_core.base import background
from aimdo_core.device.device import Device

from .lease import Lease, release_all
from .segment import Segment

Leases = dict[Segment, Lease]  # the oldest first

_this_thread = threading.local()


class _ThreadMark:
    """Dies with its thread, whose leases then end."""

    def __init__(self, device: Device) -> None:
        library = device.library
        self.number = number = library.aimdo_thread_number()
        background.after_collection(
            self, lambda: library.aimdo_transfer_abandon_thread(device.handle, number)
        )


class HeldLeases:
    """One model's, by thread."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_thread: dict[int, Leases] = {}

    def _thread_number(self) -> int:
        marks, key = vars(_this_thread), str(self._device.ordinal)
        if key not in marks:
            marks[key] = _ThreadMark(self._device)
        return int(marks[key].number)

    def open_own(self) -> Leases:
        """Takes this thread's out of the table, and sees to it that new ones end with it."""
        return self._by_thread.pop(self._thread_number(), {})

    def keep_own(self, leases: Leases) -> None:
        self._by_thread[self._thread_number()] = leases

    def forget_own(self) -> Leases:
        return self.open_own() if self._by_thread else {}

    def release_own(self) -> None:
        release_all(self.forget_own().values())
