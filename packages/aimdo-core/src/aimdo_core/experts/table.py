"""Which slices the cache holds, and how hot each is: tables that kernels keep on the device.

Every slice of a pool's weights is an entry. Its heat grows with each use, and fades with all uses.
A slice that misses takes the coldest slot, if it is clearly hotter than the slice that is there.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from aimdo_core.base.sizes import KIB

# One program holds a whole pool, and a whole request, in its registers.
MOST_ENTRIES, MOST_SLICES, MOST_LISTED = 8192, 1024, 64
LEAST_SLICES, LEAST_SLICE_BYTES = 4, 64 * KIB
# Kernels move this many bytes at a time.
SLICE_ALIGNMENT = 16
# For as many uses as a pool has entries: a half-life of four times that. On real routing, twice or
# half of it misses a little more.
FADING = 0.173
# Without it, slices of equal heat would push each other out just before their turn.
MARGIN = 1.25
# 128 bytes for each thread, since reads over the bus need many in flight.
TILE_BYTES = 32 * KIB
# Of a tile in a file, as safetensors aligns its tensors.
TILE_ALIGNMENT = 8
# The bus brings fewer slices than this while one layer computes.
GUESSES = 4
# How far one pair of requests moves the odds.
LEARNING_RATE = 1 / 16

# The owner of a slot that holds nothing, and of one that has no memory.
FREE, ABSENT = -1, -2
# The columns of a step, which fills one row of a target. The first two are addresses, or 0. A
# negative source is minus the address of a table, which has that of each tile.
SOURCE, SLOT, NEXT_ROW, SLICE = range(4)
STEP_WORDS = 4


def tiles_in(row_bytes: int) -> int:
    return -(-row_bytes // TILE_BYTES)


def list_tiles(
    begins: Sequence[int], addresses: Sequence[int], slices: int, row_bytes: int
) -> torch.Tensor:
    """The address of each, for a weight whose runs begin at those of its bytes and lie there."""
    arange, tensor = partial(torch.arange, device="cpu"), partial(torch.tensor, device="cpu")
    offsets = arange(slices)[:, None] * row_bytes + arange(tiles_in(row_bytes)) * TILE_BYTES
    runs = torch.searchsorted(tensor(begins), offsets, right=True) - 1
    return (tensor(addresses) - tensor(begins))[runs] + offsets


def slices_in(tensor: torch.Tensor, weight_bytes: int) -> int:
    """How many the weight has, if this view of it is a stack of large matrices. Or else 0."""
    if tensor.dim() < 3 or not LEAST_SLICES <= (count := tensor.shape[0]) <= MOST_SLICES:
        return 0
    size = tensor.stride(0) * tensor.element_size()
    is_stack = count * size == weight_bytes and not size % SLICE_ALIGNMENT
    return count if is_stack and size >= LEAST_SLICE_BYTES else 0


class Request(NamedTuple):
    """The slices that an operator reads, and the rows of its target that they go to."""

    values: torch.Tensor  # on the device: int32 and in range, or int64 for `check_indices`
    # Then value i ends the group of vectors for slice i, which goes to row i unless that is empty.
    # Otherwise value i is the slice for row i.
    grouped: bool


class Table:
    """A slot holds an entry only if each names the other, so either can be reset alone."""

    def __init__(self, offsets: Sequence[int], base: int, slot_bytes: int, traffic: torch.Tensor):
        """There are as many slots as entries. `traffic` adds up the bytes read, and missed."""
        self.size, device = len(offsets), traffic.device
        self.heat = torch.zeros(self.size, dtype=torch.float32, device=device)
        self.slot_of = torch.full_like(self.heat, FREE, dtype=torch.int32)
        self.owners = torch.full_like(self.slot_of, ABSENT)
        addresses = [base + offset for offset in offsets]
        self.addresses = torch.tensor(addresses, dtype=torch.int64, device=device)
        self.steps = self.addresses.new_zeros(MOST_SLICES, STEP_WORDS)
        self.traffic = traffic
        parts = (self.heat, self.slot_of, self.owners, self.addresses, self.steps, traffic)
        self.pointers = tuple(part.data_ptr() for part in parts)
        self.steps_address, self.usable = self.steps.data_ptr(), 0
        self._ends = [offset + slot_bytes for offset in offsets]

    def slots_below(self, held_bytes: int) -> int:
        return bisect(self._ends, held_bytes)

    def use_slots_below(self, held_bytes: int) -> None:
        usable = self.slots_below(held_bytes)
        self.owners[usable:].fill_(ABSENT)
        self.owners[self.usable : usable].fill_(FREE)
        self.usable = usable


class Requests:
    """What a weight has been asked for, and what the next was asked for after each slice."""

    def __init__(self, slices: int, following_slices: int, device: torch.device) -> None:
        self.last, self.before = torch.zeros(2, MOST_LISTED, dtype=torch.int32, device=device)
        self.odds = torch.zeros(slices, following_slices, dtype=torch.float32, device=device)
        self.pointers = tuple(part.data_ptr() for part in (self.last, self.before, self.odds))


class Spare:
    """Room for so many tiles of guessed slices, one slice after another. Each has the address that
    it was read from as its tag, or else 0."""

    def __init__(self, room: int, device: torch.device) -> None:
        self.room, self.tags = room, torch.zeros(room, dtype=torch.int64, device=device)
        self.tiles = torch.empty(room, TILE_BYTES, dtype=torch.uint8, device=device)
        self.pointers = (self.tiles.data_ptr(), self.tags.data_ptr(), room)


class Entries(NamedTuple):
    """One weight's."""

    table: Table
    first: int
    slices: int
    row_bytes: int  # of a slice as it is stored

    def absent(self) -> list[int]:
        """The slices that have no slot. Waits for the device."""
        slots = self.table.slot_of[self.first : self.first + self.slices].tolist()
        owners = self.table.owners.tolist()
        return [at for at, slot in enumerate(slots) if slot < 0 or owners[slot] != self.first + at]

    def forget(self) -> None:
        self.table.slot_of[self.first : self.first + self.slices].fill_(FREE)
