"""How much VRAM a training step has, and how much of it is left."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from aimdo_core.device.device import Device
from aimdo_core.spilling.spiller import Spiller
from aimdo_core.spilling.transfers import Transfer

# All in parts of the card. What is left for operators' own tensors, until it proves too little:
CARD_PER_MARGIN, MOST_MARGIN = 8, 3 / 4
CARD_PER_WINDOW = 24  # what may be under way in one direction: a layer or two
CARD_PER_LOOK = 64  # measuring takes 0.3 ms, so it waits until tensors have taken this much


class Left(NamedTuple):
    free: int  # as the driver has it, less the headroom
    beside_weights: int  # with torch's cache
    in_all: int  # if every weight gave way

    def after(self, size: int) -> "Left":
        return Left(self.free - size, self.beside_weights - size, self.in_all - size)


class StepRoom:
    def __init__(self, device: Device, spiller: Spiller) -> None:
        self.device, self.spiller, self.transfers = device, spiller, spiller.transfers
        self.stream = device.current_stream()
        self.card_bytes = self._added_margin_bytes = self._unmeasured_bytes = 0
        self.left = Left(0, 0, 0)
        self.least_free_bytes = 0  # since the last pass began
        self._has_graphs: tuple[int, bool] | None = None
        self.begin_pass()

    @property
    def margin_bytes(self) -> int:
        most_bytes = int(MOST_MARGIN * self.card_bytes)
        return min(self.least_margin_bytes + self._added_margin_bytes, most_bytes)

    @property
    def least_margin_bytes(self) -> int:
        return self.card_bytes // CARD_PER_MARGIN

    @property
    def window_bytes(self) -> int:
        return self.card_bytes // CARD_PER_WINDOW

    def widen_margin(self, overflowed_bytes: int) -> bool:
        """False if it is as wide as can be."""
        before = self.margin_bytes
        self._added_margin_bytes += min(overflowed_bytes, 2 * self.least_margin_bytes)
        return self.margin_bytes > before

    def measure(self) -> Left:
        device, lent_bytes = self.device, self.spiller.info().lent_bytes
        idle_bytes = self.spiller.memory.idle_bytes()
        if lent_bytes and self.spiller.memory.caches_blocks:  # torch counts that RAM as VRAM
            idle_bytes = max(0, idle_bytes - max(0, lent_bytes - self.transfers.ram_bytes()))
        in_all = device.library.aimdo_spill_room_bytes(device.handle)
        free = device.info().free_bytes - device.limits.headroom
        self.left, self._unmeasured_bytes = Left(free, free + idle_bytes, in_all + idle_bytes), 0
        self.least_free_bytes = min(self.least_free_bytes, free)
        return self.left

    def begin_pass(self, lasting_bytes: int = 0) -> None:
        """Gradients and state hold that much VRAM."""
        device = self.device
        self.stream, self.least_free_bytes = device.current_stream(), self.measure().free
        held_bytes = device.runtime.reserved_bytes(device.ordinal) - self.spiller.info().lent_bytes
        card_bytes = self.left.in_all - self.left.beside_weights + self.left.free + held_bytes
        self.card_bytes = max(card_bytes, self.left.in_all + lasting_bytes, 0)

    def left_after(self, size: int) -> Left:
        """Once tensors have grown by about that much."""
        self._unmeasured_bytes += size
        if self._unmeasured_bytes * CARD_PER_LOOK >= self.card_bytes:
            return self.measure()
        self.left = self.left.after(size)
        return self.left

    def look_for_graphs_again(self) -> None:
        self._has_graphs = None

    def forget_estimate(self) -> None:
        self._unmeasured_bytes = self.card_bytes

    def note_freed(self, size: int) -> None:
        self.left = self.left.after(-size)

    def may_move(self) -> bool:
        """Not for another stream, nor while a graph may have the addresses."""
        device = self.device
        if not device.limits.spill or device.current_stream() != self.stream:
            return False
        captures = self.spiller.info().captures
        if not self._has_graphs or self._has_graphs[0] != captures:
            self._has_graphs = captures, self.spiller.memory.has_graphs()
        return not (self._has_graphs[1] or device.is_capturing())

    def begin(self, tensor: Tensor, holders: int, *, to_ram: bool) -> Transfer | None:
        if not (self.transfers.may_move(tensor.untyped_storage(), holders) and self.may_move()):
            return None
        self.spiller.begin_training()
        return self.transfers.begin(tensor, to_ram=to_ram)


class Departures:
    """Those that are on their way to RAM. The kernels wait for one only once many follow it."""

    def __init__(self, room: StepRoom) -> None:
        self._room, self.size = room, 0
        self._queue = deque[tuple[Transfer, Callable[[Transfer], object]]]()

    def add(self, transfer: Transfer, finish: Callable[[Transfer], object]) -> None:
        self._queue.append((transfer, finish))
        self.size += transfer.size
        while len(self._queue) > 1 and self.size > self._room.window_bytes:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        transfer, finish = self._queue.popleft()
        self.size = self.size - transfer.size if self._queue else 0
        finish(transfer)
        self._room.note_freed(transfer.size)

    def finish(self) -> None:
        while self._queue:
            self._finish_oldest()

    def give_up(self) -> None:
        while self._queue:
            self._room.transfers.finish(self._queue.popleft()[0])
        self.size = 0
