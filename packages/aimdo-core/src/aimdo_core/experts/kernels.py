"""The cache's kernels, for any vendor's GPU. reference.py says what each does.

The host never learns which slices were routed, so it need not wait, and a graph can hold it all.
Addresses come as numbers, as in packing/kernel.py.
"""

import inspect
from typing import Any

import torch
import triton
import triton.language as tl

from aimdo_core.backend.vendor import detect_vendor
from aimdo_core.device.device import Device
from aimdo_core.packing import format as layout
from aimdo_core.packing.format import Shape
from aimdo_core.packing.kernel import BLOCKS_PER_PROGRAM, WARPS, unpack_blocks
from aimdo_core.torch_compat.current_device import on_gpu
from aimdo_core.torch_compat.internals import kernel_on, raw_address

from . import reference, table
from .table import Entries, Request, Requests, Spare, Table

MANY_WARPS = 8
# Enough programs to fill the bus, which leave the rest of the GPU to the layer that computes.
# On an H200, twice as many gain 1%, and four times as many are slower than no guesses.
SENDERS, SENDER_WARPS = 16, 4

FADING, MARGIN = tl.constexpr(table.FADING), tl.constexpr(table.MARGIN)
ABSENT, ENTRIES = tl.constexpr(table.ABSENT), tl.constexpr(table.MOST_ENTRIES)
SOURCE, SLOT = tl.constexpr(table.SOURCE), tl.constexpr(table.SLOT)
NEXT_ROW, SLICE = tl.constexpr(table.NEXT_ROW), tl.constexpr(table.SLICE)
STEP_WORDS, NEVER = tl.constexpr(table.STEP_WORDS), tl.constexpr(1e30)
GUESSES, LEARNING_RATE = tl.constexpr(table.GUESSES), tl.constexpr(table.LEARNING_RATE)
TILE_BYTES, LINE_BYTES = tl.constexpr(table.TILE_BYTES), tl.constexpr(layout.ROW_ALIGNMENT)
BLOCK_BYTES, PIECE_BYTES = tl.constexpr(layout.BLOCK_BYTES), tl.constexpr(table.SLICE_ALIGNMENT)


def _kernel(function: Any) -> Any:
    """One build serves all values of its arguments, so the one that was tested is what runs."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


@triton.jit  # type: ignore[untyped-decorator]
def _on_host(host: tl.int64, part: tl.tensor, row_bytes: tl.int64) -> tl.tensor:
    """The source of that slice."""
    tiles = (row_bytes + (TILE_BYTES - 1)) // TILE_BYTES
    return host + part * tl.where(host > 0, row_bytes, -8 * tiles)


@_kernel
def plan(
    heat: tl.int64, slot_of: tl.int64, owners: tl.int64, addresses: tl.int64, steps: tl.int64,
    traffic: tl.int64, size: tl.int32, first: tl.int32, slices: tl.int32, row_bytes: tl.int64,
    values: tl.int64, count: tl.int32, host: tl.int64, target: tl.int64,
    GROUPED: tl.constexpr, UNCHECKED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    heat_at = heat.to(tl.pointer_type(tl.float32))
    slot_at = slot_of.to(tl.pointer_type(tl.int32))
    owner_at = owners.to(tl.pointer_type(tl.int32))
    address_at = addresses.to(tl.pointer_type(tl.int64))
    value_at = values.to(tl.pointer_type(tl.int32))
    row, every = tl.arange(0, ROWS), tl.arange(0, ENTRIES)
    listed = row < count
    if UNCHECKED:
        index = tl.load(values.to(tl.pointer_type(tl.int64)) + row, listed, other=0)
        is_valid = (index >= -slices) & (index < slices)
        tl.device_assert(is_valid, "index out of bounds for a stack of experts")
        index = tl.where(index < 0, index + slices, index) * is_valid
        value = tl.where(listed, index.to(tl.int32), -1)
    else:
        value = tl.load(value_at + row, listed, other=-1)
    if GROUPED:
        part, next_row = row, tl.zeros_like(row) + count
        begin = tl.load(value_at + row - 1, listed & (row > 0), other=0)
        uses = tl.where(listed, tl.abs(value - begin), 0)
    else:
        part, same = value, value[:, None] == value[None, :]
        next_row = tl.min(tl.where(same & (row[None, :] > row[:, None]), row[None, :], count), 1)
        is_first = tl.min(tl.where(same, row[None, :], ROWS), 1) == row
        uses = tl.where(listed & is_first, tl.sum(same.to(tl.int32), 1), 0)
    wanted, name = uses > 0, first + part
    traffic_at = traffic.to(tl.pointer_type(tl.int64))
    # First, since that stops the guesses.
    tl.atomic_add(traffic_at, row_bytes * tl.sum(wanted.to(tl.int32)), sem="relaxed")

    total = tl.maximum(tl.sum(uses), 1).to(tl.float32)
    counted = tl.minimum(total, slices.to(tl.float32))
    left = 1 - counted * FADING / size.to(tl.float32)
    warmth = tl.load(heat_at + name, wanted, other=0) * left + uses * (counted / total)
    slot = tl.load(slot_at + name, wanted, other=-1)
    hit = wanted & (tl.load(owner_at + slot, slot >= 0, other=-1) == name)
    missed = wanted & ~hit
    # Threads read what others write here, so each stage waits for the last.
    tl.debug_barrier()
    tl.store(heat_at + every, tl.load(heat_at + every, every < size) * left, every < size)
    tl.debug_barrier()
    tl.store(heat_at + name, NEVER, wanted)
    tl.debug_barrier()

    owner = tl.load(owner_at + every, every < size, other=ABSENT)
    is_held = tl.load(slot_at + owner, owner >= 0, other=-1) == every
    cold = tl.where(owner == ABSENT, NEVER, tl.load(heat_at + owner, is_held, other=-1))
    rivals = tl.where(missed, warmth, -NEVER)
    hottest, coldest = tl.max(rivals), tl.min(cold)
    slot = tl.where(hit, slot, -1)
    while hottest > MARGIN * coldest:
        winner = row == tl.min(tl.where(rivals == hottest, row, ROWS))
        victim = tl.min(tl.where(cold == coldest, every, ENTRIES))
        slot, rivals = tl.where(winner, victim, slot), tl.where(winner, -NEVER, rivals)
        cold = tl.where(every == victim, NEVER, cold)
        hottest, coldest = tl.max(rivals), tl.min(cold)
    admitted = missed & (slot >= 0)
    tl.debug_barrier()

    tl.store(heat_at + name, warmth, wanted)
    tl.store(slot_at + name, slot, admitted)
    tl.store(owner_at + slot, name, admitted)
    tl.atomic_add(traffic_at + 1, row_bytes * tl.sum(missed.to(tl.int32)), sem="relaxed")
    address = tl.load(address_at + slot, slot >= 0, other=0)
    elsewhere = tl.where(host != 0, _on_host(host, part, row_bytes), target + row * row_bytes)
    step_at = steps.to(tl.pointer_type(tl.int64)) + row * STEP_WORDS
    tl.store(step_at + SOURCE, tl.where(missed, elsewhere, address), listed)
    tl.store(step_at + SLOT, tl.where(missed, address, 0), listed)
    tl.store(step_at + NEXT_ROW, next_row, listed)
    tl.store(step_at + SLICE, part, listed)


@triton.jit  # type: ignore[untyped-decorator]
def _tile_of(source: tl.int64, tile: tl.int64) -> tl.tensor:
    listed = tl.load((-source).to(tl.pointer_type(tl.int64)) + tile, source < 0, other=0)
    return tl.where(source < 0, listed, source + tile * TILE_BYTES)


@triton.jit  # type: ignore[untyped-decorator]
def _words_at(address: tl.int64, SKEWED: tl.constexpr) -> tl.tensor:
    if SKEWED:
        words_at = address.to(tl.pointer_type(tl.int64))
    else:
        words_at = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), PIECE_BYTES)
    return words_at


@triton.jit  # type: ignore[untyped-decorator]
def _read_tile(source: tl.int64, pieces: tl.int64, SKEWED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """At most so many pieces. Gives its words, their places, and which of them there are."""
    if SKEWED:  # the bus moves whole lines, so each warp begins at one
        word = tl.arange(0, TILE_BYTES // 8) + (-source & (LINE_BYTES - 1)).to(tl.int32) // 8
        word &= TILE_BYTES // 8 - 1
        inside = word < pieces * (PIECE_BYTES // 8)
    else:
        word = tl.arange(0, TILE_BYTES // 4)
        inside = word < pieces * (PIECE_BYTES // 4)
    return tl.load(_words_at(source, SKEWED) + word, inside), word, inside


@triton.jit  # type: ignore[untyped-decorator]
def _deliver(
    source: tl.int64, tile: tl.int64, step_at: tl.tensor, row: tl.int64, rows: tl.int32,
    pieces: tl.int64, target: tl.int64, SKEWED: tl.constexpr,
) -> None:  # fmt: skip
    """To its slot, and to each row that has its slice."""
    begin = tile * TILE_BYTES
    words, word, inside = _read_tile(source, pieces - tile * (TILE_BYTES // PIECE_BYTES), SKEWED)
    slot = tl.load(step_at + row * STEP_WORDS + SLOT)
    if slot != 0:
        tl.store(_words_at(slot + begin, SKEWED) + word, words, inside)
    while row < rows:
        place = target + row * pieces * PIECE_BYTES + begin
        tl.store(_words_at(place, SKEWED) + word, words, inside)
        row = tl.load(step_at + row * STEP_WORDS + NEXT_ROW)


@triton.jit  # type: ignore[untyped-decorator]
def _copy_tile(source: tl.int64, pieces: tl.int64, target: tl.int64, SKEWED: tl.constexpr) -> None:
    words, word, inside = _read_tile(source, pieces, SKEWED)
    tl.store(_words_at(target, SKEWED) + word, words, inside)


@_kernel
def gather(
    steps: tl.int64, rows: tl.int32, pieces: tl.int64, target: tl.int64, last: tl.int64,
    spare: tl.int64, tags: tl.int64, room: tl.int32,
) -> None:  # fmt: skip
    step_at = steps.to(tl.pointer_type(tl.int64))
    tile, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if (tile == 0) & (last != 0):
        part = tl.load(step_at + row * STEP_WORDS + SLICE).to(tl.int32)
        tl.store(last.to(tl.pointer_type(tl.int32)) + row, part)
    source = tl.load(step_at + row * STEP_WORDS + SOURCE)
    if source != 0:
        source = _tile_of(source, tile)
        tiles = (pieces * PIECE_BYTES + (TILE_BYTES - 1)) // TILE_BYTES
        for rank in tl.static_range(GUESSES):
            place = rank * tiles + tile
            tag = tl.load(tags.to(tl.pointer_type(tl.int64)) + place, place < room, other=0)
            source = tl.where(tag == source, spare + place * TILE_BYTES, source)
        if source & (LINE_BYTES - 1) == 0:
            _deliver(source, tile, step_at, row, rows, pieces, target, False)
        else:
            _deliver(source, tile, step_at, row, rows, pieces, target, True)


@_kernel
def guess(
    last: tl.int64, before: tl.int64, odds: tl.int64, followed: tl.int64, count: tl.int32,
    slot_of: tl.int64, owners: tl.int64, traffic: tl.int64, first: tl.int32, slices: tl.int32,
    pieces: tl.int64, host: tl.int64, spare: tl.int64, tags: tl.int64, room: tl.int32,
    SLICES: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    last_at, before_at = last.to(tl.pointer_type(tl.int32)), before.to(tl.pointer_type(tl.int32))
    program, part = tl.program_id(0), tl.arange(0, SLICES)
    odds_at, exists = odds.to(tl.pointer_type(tl.float32)) + part, part < slices
    total, row = tl.zeros([SLICES], tl.float32), 0
    if program == PROGRAMS:  # it learns, while the others send
        while row < count:
            came = tl.load(followed.to(tl.pointer_type(tl.int32)) + row)
            total, row = tl.where(part == came, 1.0, total), row + 1
        while row > 0:
            row -= 1
            learnt_at = odds_at + tl.load(before_at + row) * slices
            old = tl.load(learnt_at, exists)
            tl.store(learnt_at, old + LEARNING_RATE * (total - old), exists)
        tl.debug_barrier()
        tl.store(before_at + part, tl.load(last_at + part, part < count), part < count)
    else:
        # An atomic gives all threads one answer, so a tile is sent whole or not at all.
        traffic_at = traffic.to(tl.pointer_type(tl.int64))
        read_bytes = tl.atomic_add(traffic_at, 0, sem="relaxed")
        tag_at, own = tags.to(tl.pointer_type(tl.int64)), program + PROGRAMS * part
        tl.store(tag_at + own, 0, own < room)
        while row < count:
            chance = tl.load(odds_at + tl.load(last_at + row) * slices, exists, other=0)
            total, row = total + chance * chance, row + 1
        # The next plan may be changing these, which at worst makes a poor guess.
        slot = tl.load(slot_of.to(tl.pointer_type(tl.int32)) + first + part, exists, other=-1)
        owner = tl.load(owners.to(tl.pointer_type(tl.int32)) + slot, slot >= 0, other=-1)
        total = tl.where(owner == first + part, 0.0, total)
        tl.debug_barrier()

        tiles = ((pieces * PIECE_BYTES + (TILE_BYTES - 1)) // TILE_BYTES).to(tl.int32)
        place, rank, best, pick = program, -1, 1.0, 0
        while (place < tl.minimum(room, GUESSES * tiles)) & (best > 0):
            if place >= (rank + 1) * tiles:
                best, rank = tl.max(total), rank + 1
                pick = tl.min(tl.where(total == best, part, SLICES))
                total = tl.where(part == pick, 0.0, total)
            elif tl.atomic_add(traffic_at, 0, sem="relaxed") != read_bytes:
                best = 0.0
            else:
                tile = (place - rank * tiles).to(tl.int64)
                source = _tile_of(_on_host(host, pick, pieces * PIECE_BYTES), tile)
                left = pieces - tile * (TILE_BYTES // PIECE_BYTES)
                if source & (LINE_BYTES - 1) == 0:
                    _copy_tile(source, left, spare + place.to(tl.int64) * TILE_BYTES, False)
                else:
                    _copy_tile(source, left, spare + place.to(tl.int64) * TILE_BYTES, True)
                tl.store(tag_at + place, source)
                place += PROGRAMS


@_kernel
def unpack(
    steps: tl.int64, grouped: tl.int32, source: tl.int64, row_bytes: tl.int64, target: tl.int64,
    blocks: tl.int32, base: tl.int32, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    was_read = tl.load(steps.to(tl.pointer_type(tl.int64)) + row * STEP_WORDS + SOURCE) != 0
    if was_read | (grouped == 0):
        raw = target + row * blocks * BLOCK_BYTES
        unpack_blocks(source + row * row_bytes, raw, blocks, base, ROWS)


class Launcher:
    """Compiles at its first launch. Later ones go as torch.compile's do, at far less cost."""

    def __init__(self, device: Device, kernel: Any, warps: int, *constants: object) -> None:
        self._device, self.kernel, self.constants = device, kernel, constants
        self.options = {"num_warps": warps, "enable_fp_fusion": False}
        self._built: Any = None

    def __call__(self, width: int, height: int, stream: int, *args: int) -> None:
        device = self._device
        if not device.runtime.is_current(device.ordinal):
            on_gpu(device.ordinal, lambda: self(width, height, stream, *args))
        elif built := self._built:
            kernel_on(built, width, height, stream)(*args, *self.constants)
        else:
            self._built = self.kernel[width, height](*args, *self.constants, **self.options)


class Kernels(reference.Kernels):
    can_be_captured = True

    def __init__(self, device: Device) -> None:
        self.device, self.table_device = device, device.torch_device
        self.read_host_memory = True
        # On AMD a failed assertion needs the host's help, which not every system can give.
        self.check_indices = detect_vendor()[0] == "cuda"
        self.plan_listed = Launcher(device, plan, MANY_WARPS, False, False, table.MOST_LISTED)
        self.plan_unchecked = Launcher(device, plan, MANY_WARPS, False, True, table.MOST_LISTED)
        self.plan_unchecked.options |= {"debug": True, "sanitize_overflow": False}
        self.plan_grouped = Launcher(device, plan, MANY_WARPS, True, False, table.MOST_SLICES)
        self.gather_rows = Launcher(device, gather, MANY_WARPS)
        self.send_guesses = Launcher(device, guess, SENDER_WARPS, table.MOST_SLICES, SENDERS)
        self.unpack_rows = Launcher(device, unpack, WARPS, BLOCKS_PER_PROGRAM)

    def plan(self, entries: Entries, request: Request, host: int, target: int, stream: int) -> None:
        (pool, *own), (values, grouped) = entries, request
        listed = self.plan_unchecked if values.dtype is torch.int64 else self.plan_listed
        launch = self.plan_grouped if grouped else listed
        asked = (raw_address(values), values.numel(), host, target)
        launch(1, 1, stream, *pool.pointers, pool.size, *own, *asked)

    def gather(
        self,
        entries: Entries,
        rows: int,
        target: int,
        stream: int,
        requests: Requests | None = None,
        spare: Spare | None = None,
    ) -> None:
        steps, size = entries.table.steps_address, entries.row_bytes
        tiles = table.tiles_in(size)
        own = (steps, rows, size // table.SLICE_ALIGNMENT, target)
        guessed = spare.pointers if spare else (0, 0, 0)
        self.gather_rows(
            tiles, rows, stream, *own, requests.pointers[0] if requests else 0, *guessed
        )

    def guess(
        self,
        requests: Requests,
        followed: Requests,
        following: Entries,
        count: int,
        host: int,
        spare: Spare,
        stream: int,
    ) -> None:
        (pool, first, slices, size), past = following, (*requests.pointers, followed.pointers[0])
        _, slot_of, owners, _, _, traffic = pool.pointers
        stack = (slot_of, owners, traffic, first, slices, size // table.SLICE_ALIGNMENT, host)
        self.send_guesses(SENDERS + 1, 1, stream, *past, count, *stack, *spare.pointers)

    def unpack(
        self, table: Table, request: Request, shape: Shape, source: int, target: int, stream: int
    ) -> None:
        grid = (-(-shape.blocks // BLOCKS_PER_PROGRAM), request.values.numel())
        rows = (table.steps_address, int(request.grouped), source, shape.size, target)
        self.unpack_rows(*grid, stream, *rows, shape.blocks, shape.base)
