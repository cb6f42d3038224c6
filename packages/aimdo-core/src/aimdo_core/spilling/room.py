"""Makes room in VRAM: from torch's cache first, and then from the tensors that are worth least."""

from collections import Counter
from collections.abc import Iterable

from aimdo_core.backend.tensor_memory import TensorMemory
from aimdo_core.base.sizes import MIB, round_up
from aimdo_core.device.device import Device
from aimdo_core.torch_compat.storage_layout import address_of

from .forecast import Forecast
from .moves import Move, Mover
from .tracking import Tracked, Tracker

# torch's native allocator gives a tensor of this size a segment to itself, rounded to the second.
OWN_SEGMENT_BYTES, SEGMENT_STEP_BYTES = 10 * MIB, 2 * MIB


class Room:
    def __init__(self, device: Device, memory: TensorMemory) -> None:
        self._device, self._memory = device, memory
        self.mover, self.forecast = Mover(device, memory), Forecast()
        self.tracker = Tracker(device.torch_device, self._is_in_ram)
        self._cached: dict[int, int] = {}  # the sizes of blocks that torch keeps idle, by address
        self.cache_has_ram = False  # which torch would hand out as if it were VRAM
        self.may_move = True
        self.begin_pass()

    def begin_pass(self) -> None:
        self.was_short = self._has_searched = self._ram_is_full = False
        self.forecast.begin_pass()

    def _is_in_ram(self, address: int) -> bool | None:
        self.note_taken(address)
        return self.mover.is_in_ram(address) or (False if self._memory.is_vram(address) else None)

    # ---- torch's cache ----

    def tidy(self) -> None:
        for tracked in self.tracker.take_dead():
            self.forecast.note_death(tracked)
            self.note_freed(tracked.address, tracked.size, in_ram=tracked.in_ram)
        if self.cache_has_ram:
            self.empty_cache()

    def note_taken(self, address: int) -> None:
        self._cached.pop(address, None)

    def note_freed(self, address: int, size: int, *, in_ram: bool) -> None:
        if in_ram:
            self.cache_has_ram = True
        elif self._memory.caches_blocks:
            self._cached[address] = round_up(size, SEGMENT_STEP_BYTES)

    def empty_cache(self) -> None:
        if self._memory.caches_blocks:
            self._device.runtime.empty_cache()
        self._cached.clear()
        self.cache_has_ram = False

    def _free_bytes(self) -> int:
        free_bytes: int = self._device.library.aimdo_spill_room_bytes(self._device.handle)
        return free_bytes + (0 if self._memory.caches_blocks else self._memory.idle_bytes())

    def _uncached(self, sizes: list[int]) -> int:
        wanted = Counter(round_up(size, SEGMENT_STEP_BYTES) for size in sizes)
        return sum((wanted - Counter(self._cached.values())).elements())

    # ---- Making room ----

    def make(self, sizes: list[int], operands: list[Tracked]) -> int:
        """For those allocations, the most important first. Returns the bytes that are then to
        spare, or less than nothing if some of them will overflow."""
        free_bytes = self._free_bytes()
        if self._uncached(sizes) <= max(free_bytes, 0):
            return max(free_bytes + sum(self._cached.values()) - sum(sizes), 0)
        self.was_short = True
        self.empty_cache()
        wanted = list(sizes)
        while (lacking := self._lacking(wanted)) > 0 and wanted:
            movable = self._movable(operands)
            if sum(each.size for each in movable) < lacking and not self._has_searched:
                self.search()
            elif sum(each.size for each in movable) < lacking:
                wanted.pop()
            elif not self.send_to_ram(self._choose(movable, lacking)):
                break
        return -lacking - sum(sizes) + sum(wanted)

    def _lacking(self, sizes: list[int]) -> int:
        # What a small tensor leaves goes only to other small ones.
        shares = self._memory.caches_blocks and max(sizes, default=0) < OWN_SEGMENT_BYTES
        return sum(sizes) - self._free_bytes() - (self._memory.idle_bytes() if shares else 0)

    def search(self) -> object:
        self._has_searched = True
        return self.tracker.search()

    def _movable(self, operands: list[Tracked]) -> list[Tracked]:
        if self._ram_is_full or not self.may_move:
            return []
        idle = (each for each in self.tracker if not each.in_ram and each not in operands)
        return [each for each in idle if each.may_move()]

    def _choose(self, movable: list[Tracked], lacking: int) -> list[Tracked]:
        def worth(tracked: Tracked) -> float:
            fit = min(1, lacking / tracked.size) * min(1, tracked.size / OWN_SEGMENT_BYTES)
            return self.forecast.worth_of_moving(tracked) * fit

        chosen, left = [], lacking
        for tracked in sorted(movable, key=worth, reverse=True):
            if left > 0:
                chosen.append(tracked)
                left -= tracked.size
        for tracked in sorted(chosen, key=worth):  # a large one may have made others needless
            if left + tracked.size <= 0:
                chosen.remove(tracked)
                left += tracked.size
        for tracked in chosen:
            self.forecast.note_late_departure(tracked)
        return chosen

    def prepare(self, tensors: Iterable[Tracked], *, to_ram: bool) -> list[Move]:
        moves = []
        for tracked in tensors:
            if not self.may_move or (to_ram and self._ram_is_full):
                break
            if move := self.mover.prepare(tracked, to_ram=to_ram):
                self.note_taken(address_of(move.other))
                moves.append(move)
            else:
                self._ram_is_full |= to_ram
                self.cache_has_ram = True
        return moves

    def note_moved(self, moves: list[Move]) -> None:
        for move in moves:
            self.note_freed(address_of(move.other), move.tracked.size, in_ram=not move.to_ram)

    def _move_now(self, tensors: list[Tracked], operands: list[Tracked], *, to_ram: bool) -> bool:
        moves = self.prepare(tensors, to_ram=to_ram)
        moved = bool(moves and self.mover.move_now(moves, operands))
        del moves
        self.empty_cache()
        return moved

    def send_to_ram(self, tensors: list[Tracked]) -> bool:
        return bool(tensors) and self._move_now(tensors, [], to_ram=True)

    def bring_back(self, tensors: list[Tracked], operands: list[Tracked]) -> bool:
        return bool(tensors) and self._move_now(tensors, operands, to_ram=False)

    def compact(self, segments: list[range]) -> None:
        """Empties those of torch's segments, which are mostly gaps."""
        inside = [each for each in self._movable([]) if any(each.address in at for at in segments)]
        self.send_to_ram(inside)

    def has_for(self, size: int) -> bool:
        return self._free_bytes() + sum(self._cached.values()) >= size
