"""Gives a storage other memory, with the same bytes. Its tensors and views follow it.

In RAM it is still the device's to torch, and page-locked, so any kernel reads and writes it there.
Both kinds of memory come from torch's allocator, which frees them as it does any other.
"""

import ctypes
import threading
import time
from typing import NamedTuple

import torch

from aimdo_core.backend import native
from aimdo_core.backend.tensor_memory import TensorMemory
from aimdo_core.base.errors import warn_once
from aimdo_core.base.interrupts import then_always
from aimdo_core.device.device import Device
from aimdo_core.torch_compat.storage_layout import address_of, data_pointer_at

from .tracking import Tracked, moving


class Move(NamedTuple):
    tracked: Tracked
    to_ram: bool
    other: torch.UntypedStorage


def _other_threads() -> native.Threads:
    own = threading.get_native_id()
    ids = [each.native_id for each in threading.enumerate() if each.native_id not in (own, None)]
    return native.Threads((ctypes.c_uint64 * len(ids))(*ids), len(ids))


class Mover:
    def __init__(self, device: Device, memory: TensorMemory) -> None:
        self._device, self._library, self._memory = device, device.library, memory
        self.moved_bytes = 0
        self.waited_seconds = 0.0  # with nothing else queued

    def is_in_ram(self, address: int) -> bool:
        return bool(self._library.aimdo_spill_is_in_ram(self._device.handle, address))

    def try_allocating(
        self, size: int, *, in_ram: bool, unlocks: bool = True
    ) -> torch.UntypedStorage | None:
        """None if there is no room there."""
        began = time.perf_counter()
        try:
            other = self._in_ram(size, unlocks=unlocks) if in_ram else self._allocate(size)
        except RuntimeError as error:
            if not self._memory.is_exhaustion(error):
                raise
            return None
        finally:
            self.waited_seconds += time.perf_counter() - began
        return other if self.is_in_ram(address_of(other)) == in_ram else None

    def _allocate(self, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device=self._device.torch_device)  # type: ignore[no-untyped-call]

    def _in_ram(self, size: int, *, unlocks: bool = True) -> torch.UntypedStorage:
        ask = self._library.aimdo_spill_ask_for_ram

        def allocate() -> torch.UntypedStorage:
            ask(True)
            return self._allocate(size)

        if unlocks:
            self._library.call("spill_make_lockable", self._device.handle, size)
        return then_always(lambda: self._memory.past_cache(allocate), lambda: ask(False))

    def fence(self) -> int:
        """Lets a later `commit` run beside whatever this thread queues in between, unless another
        thread has run since. So the long wait comes first: even our own poll wakes during one."""
        self._device.wait()
        progress: int = self._library.await_sleep(ctypes.byref(_other_threads()))
        self._device.wait()
        return progress

    def commit(self, moves: list[Move], fenced_at: int, operands: list[Tracked]) -> list[Move]:
        """Returns those that took place. Each one's `other` is then the memory that it has left."""
        with moving:
            return self._commit(moves, fenced_at, operands)

    def _commit(self, moves: list[Move], fenced_at: int, operands: list[Tracked]) -> list[Move]:
        threads = _other_threads()
        moves = [
            move
            for move in moves
            if move.tracked.in_ram != move.to_ram
            and move.tracked.may_move(is_operand=move.tracked in operands)
        ]
        held = [
            (move, storage) for move in moves if (storage := move.tracked.storage()) is not None
        ]
        rows = (native.Move * len(held))()
        for row, (move, storage) in zip(rows, held, strict=True):
            row.storage, row.other = data_pointer_at(storage), data_pointer_at(move.other)
            row.size, row.to_ram = move.tracked.size, move.to_ram

        def note_places() -> None:
            for move, storage in held:
                address = address_of(storage)
                move.tracked.in_ram, move.tracked.address = self.is_in_ram(address), address

        arguments = (self._device.handle, rows, len(rows), ctypes.byref(threads), fenced_at)
        if status := then_always(lambda: self._library.move(*arguments), note_places):
            warn_once(
                f"some tensors stay where they are, which is slow: {self._library.error(status)}"
            )
            return []
        self.moved_bytes += sum(move.tracked.size for move, _ in held)
        return [move for move, _ in held]

    def move_now(self, moves: list[Move], operands: list[Tracked]) -> list[Move]:
        fenced_at, began = self.fence(), time.perf_counter()
        done = self.commit(moves, fenced_at, operands)
        self.waited_seconds += time.perf_counter() - began
        return done
