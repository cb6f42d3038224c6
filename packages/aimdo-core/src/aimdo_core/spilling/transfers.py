"""Moves of a storage that run beside the kernels, for tensors whose next use is known.

Until it is finished, the storage keeps its old memory, so it is valid at every moment. It is marked
copy-on-write meanwhile, which shows any write, and then the move is simply given up.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from aimdo_core.backend.tensor_memory import TensorMemory
from aimdo_core.base.interrupts import then_always
from aimdo_core.device.device import Device
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import bytes_of, other_holders
from aimdo_core.torch_compat.storage_layout import address_of, data_pointer_at

from . import interception
from .moves import Mover
from .tracking import MIN_BYTES, claim, is_fixed, moving

Storage = torch.UntypedStorage


@dataclass(eq=False)
class Transfer:
    marked: torch.Tensor  # over the storage
    other: Storage
    number: int  # of its copy
    stream: int
    size: int


class Transfers:
    """All of it is ordered by the stream that is current, on which those tensors must be used."""

    def __init__(self, device: Device, memory: TensorMemory, mover: Mover) -> None:
        self._device, self._library = device, device.library
        self._memory, self._mover = memory, mover
        self._in_ram = weakref.WeakValueDictionary[int, Storage]()
        self._under_way: dict[Transfer, None] = {}
        self.moved_bytes = 0

    def is_in_ram(self, storage: Storage) -> bool:
        return self._mover.is_in_ram(address_of(storage))

    def ram_bytes(self) -> int:
        """Of what has been given RAM here, and lives."""
        return sum(each.nbytes() for each in self._in_ram.values())

    def may_move(self, storage: Storage, holders: int) -> bool:
        """Not if it has more holders than the caller knows, or its address is known."""
        is_ours = other_holders(storage) <= holders and storage.resizable()
        is_ours = is_ours and storage.device == self._device.torch_device
        if not is_ours or storage.nbytes() < MIN_BYTES or is_fixed(storage):
            return False
        return self._memory.is_vram(address_of(storage)) or self.is_in_ram(storage)

    @in_plain_mode
    def allocate(self, size: int, *, in_ram: bool) -> Storage | None:
        """None if there is no room there."""
        with interception.unseen():
            return self._allocate(size, in_ram=in_ram)

    def _allocate(self, size: int, *, in_ram: bool) -> Storage | None:
        # Most of them come from torch's cache, and need no weight to be unlocked.
        storage = self._mover.try_allocating(size, in_ram=in_ram, unlocks=False)
        if storage is None and in_ram:
            storage = self._mover.try_allocating(size, in_ram=True)
        if storage is None or not (in_ram or self._memory.is_vram(address_of(storage))):
            return None
        claim(storage)
        if in_ram:
            self._in_ram[id(storage)] = storage
        return storage

    def copy(self, to: int, source: int, size: int) -> int:
        """Between those addresses. Both must last until its number has been awaited."""
        device = self._device
        self.moved_bytes += size
        return self._library.call(
            "spill_copy", device.handle, to, source, size, device.current_stream()
        )

    def await_copy(self, number: int, stream: int) -> None:
        self._library.call("spill_await_copy", self._device.handle, number, stream)

    @in_plain_mode
    def begin(self, storage: Storage) -> Transfer | None:
        """To the side where it is not. None if that has no room."""
        size = storage.nbytes()
        with interception.unseen():
            marked = bytes_of(storage)
            internals.stock_data_pointer(storage)  # which ends any sharing, and any earlier mark
            if (other := self._allocate(size, in_ram=not self.is_in_ram(storage))) is None:
                return None
            internals.lazy_clone(marked)
        claim(storage)
        try:
            number = self.copy(address_of(other), address_of(storage), size)
            transfer = Transfer(marked, other, number, self._device.current_stream(), size)
            self._under_way[transfer] = None
        except BaseException:
            self._device.wait()  # or its memory would be freed under the copy
            raise
        return transfer

    def finish(self, transfer: Transfer, holders: int = 0) -> bool:
        """Returns whether it has moved, which it does not if it has more holders than those."""
        if transfer not in self._under_way:
            return False
        self.await_copy(transfer.number, transfer.stream)
        del self._under_way[transfer]
        with moving, internals.without_function_modes():
            storage, other = transfer.marked.untyped_storage(), transfer.other
            is_unwritten, address = internals.is_copy_on_write(transfer.marked), address_of(storage)
            internals.stock_data_pointer(storage)  # which takes the mark off
            is_same = (address_of(storage), storage.nbytes()) == (address, transfer.size)
            if not (holders and is_unwritten and is_same and self.may_move(storage, holders + 1)):
                return False
            self._in_ram.pop(id(other), None)
            pointers = data_pointer_at(storage), data_pointer_at(other)
            then_always(lambda: self._library.swap(*pointers), lambda: self._note_place(storage))
        return True

    def _note_place(self, storage: Any) -> None:
        if self.is_in_ram(storage):
            self._in_ram[id(storage)] = storage
        else:
            self._in_ram.pop(id(storage), None)

    def give_up_all(self) -> None:
        for transfer in list(self._under_way):
            self.finish(transfer)
