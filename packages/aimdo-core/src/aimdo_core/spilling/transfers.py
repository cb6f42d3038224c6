"""Moves of a storage that run beside the kernels, for tensors whose next use is known.

Until it is finished, the storage keeps its old memory, so it is valid at every moment. It is marked
copy-on-write meanwhile, which shows any write, and then the move is simply given up.

A backward pass makes two for each parameter, so every call here shows in a step's time.
"""

import weakref
from collections import deque
from dataclasses import dataclass

import torch

from aimdo_core.backend.tensor_memory import TensorMemory
from aimdo_core.device.device import Device
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import other_holders
from aimdo_core.torch_compat.storage_layout import address_of, data_pointer_at

from .moves import Mover
from .tracking import MIN_BYTES, claim, is_fixed, moving

Storage = torch.UntypedStorage
# Of RAM that a tensor has just left. Asking torch for more takes as long as the rest of a move.
SPARE_BLOCKS = 32


@dataclass(eq=False, slots=True)
class Transfer:
    tensor: torch.Tensor
    storage: Storage
    other: Storage
    size: int
    to_ram: bool
    stream: int
    number: int = -1  # of its copy


class Transfers:
    """All of it is ordered by the stream that is current, on which those tensors must be used.
    Callers keep torch's function modes and our interception away."""

    def __init__(self, device: Device, memory: TensorMemory, mover: Mover) -> None:
        self._device, self._library = device, device.library
        self._memory, self._mover = memory, mover
        self._in_ram = weakref.WeakSet[Storage]()
        self._spare = deque[Storage](maxlen=SPARE_BLOCKS)
        self._under_way: dict[Storage, Transfer] = {}
        self.moved_bytes = 0

    def is_in_ram(self, storage: Storage) -> bool:
        return self._mover.is_in_ram(address_of(storage))

    def is_moving(self, storage: Storage) -> bool:
        return storage in self._under_way

    def ram_bytes(self) -> int:
        """Of what has been given RAM here, and lives."""
        return sum(map(Storage.nbytes, self._in_ram))

    def may_move(self, storage: Storage, holders: int) -> bool:
        """Not if it has more holders than the caller knows, or its address is known."""
        if other_holders(storage) > holders or is_fixed(storage) or storage.nbytes() < MIN_BYTES:
            return False
        if not (storage.resizable() and storage.device == self._device.torch_device):
            return False
        return self._memory.is_vram(address_of(storage)) or self.is_in_ram(storage)

    def allocate(self, size: int, *, in_ram: bool) -> Storage | None:
        """None if there is no room there."""
        for spare in self._spare if in_ram else ():
            if spare.nbytes() == size:
                self._spare.remove(spare)
                return spare
        # Most of them come from torch's cache, and need no weight to be unlocked.
        storage = self._mover.try_allocating(size, in_ram=in_ram, unlocks=False)
        if storage is None and in_ram:
            self._spare.clear()
            storage = self._mover.try_allocating(size, in_ram=True)
        if storage is None or not (in_ram or self._memory.is_vram(address_of(storage))):
            return None
        claim(storage)
        if in_ram:
            self._in_ram.add(storage)
        return storage

    def copy(self, to: int, source: int, size: int) -> int:
        """Between those addresses. Both must last until its number has been awaited."""
        device, self.moved_bytes = self._device, self.moved_bytes + size
        stream = device.current_stream()
        return self._library.call("spill_copy", device.handle, to, source, size, stream)

    def await_copy(self, number: int, stream: int) -> None:
        self._library.call("spill_await_copy", self._device.handle, number, stream)

    def begin(self, tensor: torch.Tensor, *, to_ram: bool) -> Transfer | None:
        """Of its whole storage, which is on the other side. None if there is no room."""
        storage = tensor.untyped_storage()
        if earlier := self._under_way.get(storage):  # the new mark would hide a write from it
            self._end(earlier)
        if (other := self.allocate(size := storage.nbytes(), in_ram=to_ram)) is None:
            return None
        claim(storage)
        internals.stock_data_pointer(storage)  # which ends any sharing, and any earlier mark
        with internals.without_python_dispatch(), internals.without_autograd():
            internals.lazy_clone(tensor)
        transfer = Transfer(tensor, storage, other, size, to_ram, self._device.current_stream())
        try:
            transfer.number = self.copy(address_of(other), address_of(storage), size)
            self._under_way[storage] = transfer
        except BaseException:
            self._device.wait()  # or its memory would be freed under the copy
            raise
        return transfer

    def _end(self, transfer: Transfer) -> None:
        self.await_copy(transfer.number, transfer.stream)
        del self._under_way[transfer.storage]

    def finish(self, transfer: Transfer, holders: int = 0) -> bool:
        """Returns whether it has moved, which it does not if it has more holders than those."""
        if self._under_way.get(transfer.storage) is not transfer:
            return False
        self._end(transfer)
        storage, other, tensor = transfer.storage, transfer.other, transfer.tensor
        with moving:
            is_same = tensor.untyped_storage() is storage and storage.nbytes() == transfer.size
            is_unwritten, address = internals.is_copy_on_write(tensor), address_of(storage)
            # That takes the mark off, and gives another address if a lazy clone shares the memory.
            is_unshared = internals.stock_data_pointer(storage) == address
            if not (is_same and is_unwritten and is_unshared) or is_fixed(storage):
                return False
            if other_holders(storage) > holders:
                return False
            self._library.swap(data_pointer_at(storage), data_pointer_at(other))
        self._in_ram.discard(other if transfer.to_ram else storage)
        self._in_ram.add(storage if transfer.to_ram else other)
        if not transfer.to_ram:
            self._spare.append(other)
        return True

    def end_all(self) -> None:
        """On any thread, since it leaves their storages alone. A write takes the mark off."""
        for transfer in list(self._under_way.values()):
            self._end(transfer)

    def give_up_all(self) -> None:
        for transfer in list(self._under_way.values()):
            self.finish(transfer)
        self._spare.clear()
