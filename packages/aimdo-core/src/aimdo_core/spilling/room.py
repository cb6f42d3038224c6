"""Makes room in VRAM: from torch's cache first, and then from the tensors that are worth least."""

from collections import Counter
from collections.abc import Hashable
from functools import cache

import torch

from aimdo_core.backend.tensor_memory import TensorMemory
from aimdo_core.base.sizes import MIB, round_up
from aimdo_core.device.device import Device
from aimdo_core.torch_compat.storage_layout import address_of

from .cutting import Cut
from .forecast import Forecast
from .moves import Move, Mover
from .tracking import Tracked, Tracker

# torch's native allocator gives a tensor of this size a segment to itself, rounded to the second.
OWN_SEGMENT_BYTES, SEGMENT_STEP_BYTES = 10 * MIB, 2 * MIB
# Emptying the cache for smaller ones would cost more than they waste.
LARGE_BLOCK_BYTES = 128 * MIB
# Allocations may take half of the headroom, so a cut's pieces have room however full the card is.
MOST_PIECE_BYTES, HEADROOM_PER_PIECE = 128 * MIB, 2


class Room:
    def __init__(self, device: Device, memory: TensorMemory) -> None:
        self._device, self._memory = device, memory
        self.mover, self.forecast = Mover(device, memory), Forecast()
        self.tracker = Tracker(device.torch_device, self._is_in_ram)
        self._cached: dict[int, int] = {}  # the sizes of blocks that torch keeps idle, by address
        self.cache_has_ram = False  # which torch would hand out as if it were VRAM
        self.cuts: dict[Hashable, Cut | None] = {}  # None if its bits differ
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
        if self.cache_has_ram and self._memory.caches_blocks:
            self.empty_cache()

    def note_taken(self, address: int) -> None:
        self._cached.pop(address, None)

    def note_freed(self, address: int, size: int, *, in_ram: bool) -> None:
        if in_ram:
            self.cache_has_ram = True
        elif self._memory.caches_blocks:
            self._cached[address] = self.rounded(size)

    def empty_cache(self) -> None:
        self._device.runtime.empty_cache()
        self._cached.clear()
        self.cache_has_ram = False

    def _is_paged(self, size: int) -> bool:
        device = self._device
        return bool(
            device.library.aimdo_spill_is_paged(device.handle, size, self._memory.page_bytes)
        )

    def rounded(self, size: int) -> int:
        return round_up(
            size, self._memory.page_bytes if self._is_paged(size) else SEGMENT_STEP_BYTES
        )

    def _free_bytes(self) -> int:
        return int(self._device.library.aimdo_spill_room_bytes(self._device.handle))

    def _lacking(self, sizes: list[int], *, cache_is_empty: bool = True) -> int:
        uncached = Counter(map(self.rounded, sizes)) - Counter(self._cached.values())
        if not uncached and not cache_is_empty:
            return 0
        # What is left in the cache then serves only small tensors, as a pool's memory does.
        if self._memory.caches_blocks:
            is_shared = cache_is_empty and max(sizes, default=0) < OWN_SEGMENT_BYTES
        else:
            is_shared = not any(map(self._is_paged, sizes))
        idle_bytes = self._memory.idle_bytes() if is_shared else 0
        return sum(uncached.elements()) - self._free_bytes() - idle_bytes

    def _would_split(self, sizes: list[int]) -> bool:
        """The rest of that block would be lost for as long as the tensor lives."""
        wanted, cached = Counter(map(self.rounded, sizes)), Counter(self._cached.values())
        unused = list(cached - wanted)
        chosen = (
            min((each for each in unused if each > size), default=0) for size in wanted - cached
        )
        return any(block >= LARGE_BLOCK_BYTES for block in chosen)

    def spare_bytes(self) -> int:
        return self._free_bytes() + sum(self._cached.values())

    def piece_bytes(self) -> int:
        return min(MOST_PIECE_BYTES, self._device.limits.headroom // HEADROOM_PER_PIECE)

    # ---- Making room ----

    def make(self, sizes: list[int], operands: list[Tracked]) -> bool:
        """For those allocations, the most important first. False if some will overflow."""
        if self._lacking(sizes, cache_is_empty=False) <= 0:
            if self._would_split(sizes):
                self.empty_cache()
            return True
        self.was_short = True
        self.empty_cache()
        wanted, lacking = list(sizes), self._lacking(sizes)
        if lacking > 0 and self._memory.idle_bytes() >= max(lacking, LARGE_BLOCK_BYTES):
            self.compact(operands)
            lacking = self._lacking(sizes)
        while wanted and lacking > 0:
            movable = self._movable(operands, lacking)
            if sum(each.size for each in movable) < lacking:
                wanted.pop()
            elif not self.send_to_ram(self._choose(movable, lacking)):
                return False
            lacking = self._lacking(wanted)
        return wanted == sizes

    def make_for_weights(self, size: int) -> None:
        """They cannot use torch's cache, but may take the headroom if this is not enough."""
        self.was_short, self.forecast.owed_bytes = True, max(self.forecast.owed_bytes, size)
        self.empty_cache()
        while (lacking := size - self._free_bytes()) > 0:
            if not self.send_to_ram(self._choose(self._movable([], lacking), lacking)):
                return

    def search(self) -> None:
        self._has_searched = True
        self.tracker.search()

    def _movable(self, operands: list[Tracked], wanted_bytes: int = 0) -> list[Tracked]:
        if self._ram_is_full or not self.may_move:
            return []
        idle = (each for each in self.tracker if not each.in_ram and each not in operands)
        movable = [each for each in idle if each.may_move()]
        if self._has_searched or sum(each.size for each in movable) >= wanted_bytes:
            return movable
        self.search()
        return self._movable(operands)

    def _choose(self, movable: list[Tracked], lacking: int) -> list[Tracked]:
        @cache  # it looks through every step since the tensor's last use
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

    def try_allocating(self, size: int, *, in_ram: bool) -> torch.UntypedStorage | None:
        if in_ram and self._ram_is_full:
            return None
        if (storage := self.mover.try_allocating(size, in_ram=in_ram)) is None:
            self._ram_is_full |= in_ram
            self.cache_has_ram = True
        else:
            self.note_taken(address_of(storage))
        return storage

    def prepare(self, tensors: list[Tracked], *, to_ram: bool) -> list[Move]:
        return [
            Move(tracked, to_ram, other)
            for tracked in (tensors if self.may_move else ())
            if (other := self.try_allocating(tracked.size, in_ram=to_ram)) is not None
        ]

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

    def compact(self, operands: list[Tracked]) -> None:
        """Empties those of torch's segments that have large gaps."""
        segments, movable = self._memory.scattered(), self._movable(operands)
        self.send_to_ram([each for each in movable if any(each.address in at for at in segments)])

    def bring_all_back(self) -> None:
        """If they fit, so that spilling can end."""
        in_ram = [each for each in self.tracker if each.in_ram]
        size = sum(self.rounded(each.size) for each in in_ram)
        if not in_ram or size + self.forecast.owed_bytes > self.spare_bytes():
            return
        if movable := [each for each in in_ram if each.may_move()]:
            self.empty_cache()
            self.bring_back(movable, [])
