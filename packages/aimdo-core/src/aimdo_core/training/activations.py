"""What autograd saves. The oldest leave when VRAM runs short, and come back in reverse order.

They return at an even rate over the whole backward pass, as the others free their room. Just in
time, the bus would idle in its first part, and then fall behind.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from functools import partial

from torch import Tensor

from aimdo_core.spilling.tracking import MIN_BYTES
from aimdo_core.spilling.transfers import Storage, Transfer
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import bytes_of, has_strides, other_holders

from .room import Departures, StepRoom

# An operator may unpack its tensors in any order, and saves no more than this many.
NODE_SERIALS = 16
_serials = itertools.count()


class Saved:
    """One tensor. With hooks, autograd leaves it to them to notice a write."""

    def __init__(self, tensor: Tensor) -> None:
        # An operator's own result would keep its graph alive.
        is_result = type(tensor) is Tensor and tensor.grad_fn is not None
        self.tensor = tensor.detach() if is_result else tensor
        self._version = 0 if tensor.is_inference() else internals.version_of(tensor)
        self.serial = next(_serials)
        self.memory: _Memory | None = None

    def unpack(self) -> Tensor:
        if (version := internals.version_of(self.tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {list(self.tensor.shape)} is at version {version}; expected "
                f"version {self._version} instead"
            )
        return self.tensor


class _Memory:
    """A storage, for as long as any of its tensors is saved."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.size = weakref.ref(storage), storage.nbytes()
        self.saved = weakref.WeakSet[Saved]()
        self.serial = 0  # of the last, which is needed first
        self.transfer: Transfer | None = None
        self.is_cached = False  # by autocast, which does not read it again
        self.was_unpacked = False

    def holders(self) -> int:
        """Those that are accounted for. A tensor that the program holds too is not."""
        if self.is_cached and (storage := self.storage()) is not None:
            return other_holders(storage)
        tensors = {id(each.tensor): each.tensor for each in self.saved}
        return sum(internals.holders_of(each) == 1 for each in tensors.values())

    def begin_move(self, room: StepRoom, *, to_ram: bool) -> Transfer | None:
        tensor = next((each.tensor for each in self.saved), None)
        if tensor is None and self.is_cached and (storage := self.storage()) is not None:
            tensor = bytes_of(storage)
        if tensor is not None:
            self.transfer = room.begin(tensor, self.holders(), to_ram=to_ram)
        return self.transfer


class Activations:
    def __init__(self, room: StepRoom) -> None:
        self._room, self._transfers, self._departures = room, room.transfers, Departures(room)
        self._by_storage = weakref.WeakValueDictionary[int, _Memory]()
        self._in_vram: dict[weakref.ref[_Memory], None] = {}  # the oldest first
        self._in_ram: list[weakref.ref[_Memory]] = []
        self._arriving: set[_Memory] = set()
        self._cached: list[_Memory] = []
        self._is_sorted = True
        self._share_in_ram = 0.0  # of all that is saved, as the backward pass began
        self._due_bytes = 0.0  # that should have been fetched by now, and have not
        self.spared_bytes = 0  # that have not stayed in VRAM, in this pass

    def give_up_transfers(self) -> None:
        self._departures.give_up()
        while self._arriving:
            memory = self._arriving.pop()
            if transfer := memory.transfer:
                self._transfers.finish(transfer)
                memory.transfer = None

    def begin_pass(self) -> None:
        self.give_up_transfers()
        self._in_vram = dict.fromkeys(each for each in self._in_vram if each())
        self._in_ram = [each for each in self._in_ram if each()]
        self._cached, self.spared_bytes = [], 0

    def end_pass(self) -> None:
        self._departures.finish()

    # ---- Forward ----

    def pack(self, tensor: Tensor) -> Saved:
        saved, room = Saved(tensor), self._room
        if type(tensor) is not Tensor or tensor.device != room.device.torch_device:
            return saved
        if not (has_strides(tensor) and internals.has_storage(tensor)) or tensor.is_quantized:
            return saved
        if (storage := tensor.untyped_storage()).nbytes() < MIN_BYTES:
            return saved
        if room.device.current_stream() != room.stream:
            return saved  # and as a holder that is not accounted for, it keeps its storage in place
        if saved.tensor is tensor and not tensor.requires_grad:
            saved.tensor = tensor.detach()
        saved.memory = memory = self._memory_of(storage)
        memory.saved.add(saved)
        memory.serial = saved.serial
        return saved

    def note_cached(self, cast: Tensor) -> None:
        """Of a trained weight, which autocast keeps until its block ends."""
        if cast.nbytes >= MIN_BYTES:
            self._cached.append(self._memory_of(cast.untyped_storage()))
            for memory in self._cached[-3:-2]:  # the last two may be about to be read
                memory.is_cached = True

    def _memory_of(self, storage: Storage) -> _Memory:
        memory = self._by_storage.get(id(storage))
        if not memory or memory.storage() is not storage:
            self._make_room(storage.nbytes())
            memory = self._by_storage[id(storage)] = _Memory(storage)
            self._in_vram[weakref.ref(memory)] = None
        return memory

    def _make_room(self, size: int) -> None:
        room = self._room
        lacking = room.margin_bytes - room.left_after(size).in_all - self._departures.size
        for reference in list(self._in_vram) if lacking > 0 else ():
            memory = reference()
            storage = memory.storage() if memory else None
            if not memory or storage is None or self._transfers.is_in_ram(storage):
                del self._in_vram[reference]
            elif transfer := memory.begin_move(room, to_ram=True):
                del self._in_vram[reference]
                lacking -= memory.size
                self.spared_bytes += memory.size
                self._departures.add(transfer, partial(self._depart, reference))
            if lacking <= 0:
                return

    def _depart(self, reference: weakref.ref[_Memory], transfer: Transfer) -> None:
        if not (memory := reference()):
            self._transfers.finish(transfer)
        elif self._finish(memory):
            self._in_ram.append(reference)
            self._is_sorted = False

    def _finish(self, memory: _Memory) -> bool:
        transfer, memory.transfer = memory.transfer, None
        return bool(transfer and self._transfers.finish(transfer, memory.holders()))

    # ---- Backward ----

    def unpack(self, saved: Saved) -> Tensor:
        self._departures.finish()
        if not self._is_sorted:
            self._plan_returns()
        if (memory := saved.memory) and (storage := memory.storage()) is not None:
            if not memory.was_unpacked:
                memory.was_unpacked = True
                self._due_bytes += self._share_in_ram * memory.size
            self._fetch(memory, storage)
            self._arriving.discard(memory)
            self._finish(memory)
        if self._in_ram:
            self._fetch_before(saved.serial)
        return saved.unpack()

    def _plan_returns(self) -> None:
        self._in_ram.sort(key=lambda each: memory.serial if (memory := each()) else 0)
        ram_bytes, vram_bytes = _bytes_in(self._in_ram), _bytes_in(self._in_vram)
        self._share_in_ram = ram_bytes / max(ram_bytes + vram_bytes, 1)
        self._is_sorted, self._due_bytes = True, 0

    def _fetch(self, memory: _Memory, storage: Storage) -> None:
        if not memory.transfer and self._transfers.is_in_ram(storage):
            memory.begin_move(self._room, to_ram=False)
            self._arriving.add(memory)
            self._due_bytes -= memory.size

    def _has_enough_ahead(self) -> bool:
        totals = itertools.accumulate(each.size for each in self._arriving if each.saved)
        return self._due_bytes <= 0 and any(each >= self._room.window_bytes for each in totals)

    def _fetch_before(self, serial: int) -> None:
        while self._in_ram and not self._has_enough_ahead():
            memory = self._in_ram.pop()()
            storage = memory.storage() if memory and memory.saved else None
            if memory and storage is not None and memory.serial <= serial + NODE_SERIALS:
                self._fetch(memory, storage)


def _bytes_in(references: Iterable[weakref.ref[_Memory]]) -> int:
    return sum(memory.size for each in references if (memory := each()))
