"""Leasing the weights of one operation together, and leases behind raw pointers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError, ExhaustedError
from aimdo_core.base.sizes import format_size
from aimdo_core.device.device import Device, check_not_forked, lock

if TYPE_CHECKING:
    from .weight import Lease, Weight

# How long to wait for other threads' leases, each of which lasts for one operation.
PATIENCE_SECONDS = 30.0
# One kernel is taken to need no more raw pointers than this.
KERNEL_WEIGHTS = 8

_this_thread = threading.local()


def abandon_operation(device: Device) -> None:
    """Follows any failure between a lease and its release. Ctrl-C can come just as the native
    call returns, so only the core knows for sure what this thread holds."""
    check_not_forked()
    device.library.aimdo_transfer_abandon_operation(device.handle)


def abandon_thread(device: Device) -> None:
    """The same for the leases behind its raw pointers too."""
    check_not_forked()
    with lock:
        for model in device.models:
            model.pointers.forget_own()
    device.library.aimdo_transfer_abandon_thread(
        device.handle, device.library.aimdo_thread_number()
    )


class _ThreadMark:
    """Dies with its thread, whose leases then end."""

    def __init__(self, device: Device) -> None:
        library = device.library
        self.number = number = library.aimdo_thread_number()
        background.after_collection(
            self, lambda: library.aimdo_transfer_abandon_thread(device.handle, number)
        )


def _thread_number(device: Device) -> int:
    marks, key = vars(_this_thread), str(device.ordinal)
    if key not in marks:
        marks[key] = _ThreadMark(device)
    return int(marks[key].number)


def lease_all(weights: list[Weight], acquire: Callable[[int, int], int]) -> dict[Weight, Lease]:
    """Leases all of the weights that are still offloaded, together. If it raises, the caller
    must abandon the operation."""
    before, deadline = None, 0.0
    while True:
        leases: dict[Weight, Lease] = {}
        for weight in weights:
            lease = weight.try_lease(acquire)
            if lease:
                leases[weight] = lease
            elif weight.offloaded:
                break
        else:
            return leases
        # Holding none while we wait keeps two threads from starving each other.
        release_all(leases)
        device = weight.model.device
        with lock:
            for model in device.models:
                model.pointers.release_own()
        if before is None:
            deadline = time.monotonic() + PATIENCE_SECONDS
            device.runtime.empty_cache()
        else:
            now = device.transfers()
            others = before.lease_count + now.leases_granted - before.leases_granted - len(leases)
            if not others or time.monotonic() > deadline:
                raise _no_room(weights)
            time.sleep(0.001)
        before = device.transfers()


def release_all(leases: dict[Weight, Lease]) -> None:
    failure = None
    for weight, lease in leases.items():
        try:
            weight.release(lease)
        except AimdoError as error:
            failure = error
    if failure:
        raise failure


def _no_room(weights: list[Weight]) -> ExhaustedError:
    device = weights[0].model.device
    names = ", ".join(repr(weight.name) for weight in weights)
    size = format_size(sum(weight.size for weight in weights))
    limited = device.budget.vram_limit < device.total_bytes
    remedy = f"raise vram_limit ({format_size(device.budget.vram_limit)}), " if limited else ""
    return ExhaustedError(
        f"no room on the device for {names} ({size}), even with every other weight evicted: "
        f"{remedy}free some tensors, or unpin VBAR ranges"
    )


def _release_oldest(leases: dict[Weight, Lease]) -> None:
    oldest = next(iter(leases))
    oldest.release(leases.pop(oldest))


class PointerLeases:
    """Keeps the addresses that `data_ptr()` gave out valid, for kernels that take raw pointers.

    Nothing tells us when such a kernel has been launched. So a thread's leases last until its call
    of the model ends, or until it needs the room for later ones.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_thread: dict[int, dict[Weight, Lease]] = {}

    def address_of(self, weight: Weight) -> int | None:
        """None if the weight is no longer offloaded."""
        device, thread = self._device, _thread_number(self._device)
        held = self._by_thread.pop(thread, {})
        try:
            # Pinned weights cannot give way to torch, so they may take only half of the room.
            # Outside a call they get none, since no call's end is coming to release them.
            room = 0
            if weight.model.calls and len(held) > KERNEL_WEIGHTS:
                room = (device.info().held_bytes + device.spare_bytes()) // 2
            while len(held) > KERNEL_WEIGHTS and sum(other.size for other in held) > room:
                _release_oldest(held)
            acquire = device.library.aimdo_weight_acquire_at_home
            while not (lease := weight.try_lease(acquire)) and held:
                _release_oldest(held)
            lease = lease or lease_all([weight], acquire).get(weight)
            if weight in held:
                weight.release(held.pop(weight))
            if lease:
                held[weight] = lease
            return lease[0] if lease else None
        except (KeyboardInterrupt, SystemExit):
            held.clear()
            abandon_thread(device)
            raise
        finally:
            self._by_thread[thread] = held

    def forget_own(self) -> dict[Weight, Lease]:
        return self._by_thread.pop(_thread_number(self._device), {}) if self._by_thread else {}

    def release_own(self) -> None:
        release_all(self.forget_own())
