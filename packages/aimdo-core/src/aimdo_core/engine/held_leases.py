"""The leases that outlast an operation, because raw pointers to them are about."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from aimdo_core.base import background
from aimdo_core.device.device import Device

from .lease import Lease, release_all
from .segment import Segment

if TYPE_CHECKING:  # it needs torch
    from aimdo_core.memory.watch import Watch

Leases = dict[Segment, Lease]  # the oldest first

_this_thread = threading.local()


class _ThreadMark:
    """Dies with its thread, whose leases then end."""

    def __init__(self, device: Device) -> None:
        library = device.library
        watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self.number = number = library.aimdo_thread_number()
        self.watches = watches

        def end() -> None:
            _end_all(watches)
            library.aimdo_transfer_abandon_thread(device.handle, number)

        background.after_collection(self, end)


def _end_all(watches: weakref.WeakSet[Watch]) -> None:
    for watch in list(watches):
        with suppress(RuntimeError):  # the leases must end, even on a device that has failed
            watch.end()


def _own_mark(device: Device) -> _ThreadMark:
    marks, key = vars(_this_thread), str(device.ordinal)
    if key not in marks:
        marks[key] = _ThreadMark(device)
    return marks[key]  # type: ignore[no-any-return]


def end_with_thread(device: Device, watch: Watch) -> None:
    _own_mark(device).watches.add(watch)


def end_own_watches(device: Device) -> None:
    _end_all(_own_mark(device).watches)


class HeldLeases:
    """One model's, by thread."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_thread: dict[int, Leases] = {}

    def _thread_number(self) -> int:
        return int(_own_mark(self._device).number)

    def open_own(self) -> Leases:
        """Takes this thread's out of the table, and sees to it that new ones end with it."""
        return self._by_thread.pop(self._thread_number(), {})

    def keep_own(self, leases: Leases) -> None:
        self._by_thread[self._thread_number()] = leases

    def forget_own(self) -> Leases:
        return self.open_own() if self._by_thread else {}

    def release_own(self) -> None:
        release_all(self.forget_own().values())
