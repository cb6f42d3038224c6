"""What the kernels do, in plain torch. It serves the simulator, and GPUs where they cannot run."""

import math
from collections.abc import Sequence

import torch

from aimdo_core.device.device import Device
from aimdo_core.packing.format import BLOCK_BYTES, Shape
from aimdo_core.packing.unpacking import unpacker_for
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import bytes_at

from .table import (
    ABSENT,
    FADING,
    GUESSES,
    LEARNING_RATE,
    MARGIN,
    NEXT_ROW,
    SLICE,
    SLOT,
    SOURCE,
    TILE_BYTES,
    Entries,
    Request,
    Requests,
    Spare,
    Table,
    tiles_in,
)

CPU = torch.device("cpu")


class Kernels:
    """Each takes the current stream last. These wait for the device, and keep tables in RAM."""

    can_be_captured = False
    check_indices = False  # `plan` takes an index's own int64, and fails on bad ones as torch does

    def __init__(self, device: Device) -> None:
        self.device, self.table_device = device, CPU
        self.read_host_memory = device.torch_device == CPU

    @in_plain_mode
    def plan(self, entries: Entries, request: Request, host: int, target: int, stream: int) -> None:
        """Updates the table, and writes a step for each row of the target. If there is no `host`
        address, the caller uploads each slice that misses to its row, before `gather`."""
        _plan(entries, request.values.cpu().long(), request.grouped, host, target)

    @in_plain_mode
    def gather(
        self,
        entries: Entries,
        rows: int,
        target: int,
        stream: int,
        requests: Requests | None = None,
        spare: Spare | None = None,
    ) -> None:
        """Notes the slices in `requests`, and takes from `spare` what tiles it has."""
        size, tags = entries.row_bytes, spare.tags.tolist() if spare else []
        if requests:
            requests.last[:rows] = entries.table.steps[:rows, SLICE]

        def at(address: int) -> torch.Tensor:
            return bytes_at(address, size, self.device.torch_device)

        steps = entries.table.steps[:rows].tolist()
        for first, step in enumerate(steps):
            places, row = [step[SLOT]], first
            while step[SOURCE] and row < rows:
                places.append(target + row * size)
                row = steps[row][NEXT_ROW]
            for place in set(places) - {0, step[SOURCE]}:
                if step[SOURCE] > 0 and step[SOURCE] not in tags:
                    at(place).copy_(at(step[SOURCE]))
                    continue
                targets = torch.split(at(place), TILE_BYTES)
                for tile, source in zip(targets, _tiles_of(step[SOURCE], size), strict=True):
                    if spare and source in tags:
                        tile.copy_(spare.tiles[tags.index(source), : len(tile)])
                    else:
                        tile.copy_(bytes_at(source, len(tile), CPU))

    @in_plain_mode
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
        """Fills `spare` with the absent slices that are likeliest to follow the last request, from
        `host`. Then learns from the request before, and what `followed` that."""
        odds, size = requests.odds, following.row_bytes
        scores = torch.zeros(following.slices, device=CPU)
        absent = following.absent()
        scores[absent] = odds[requests.last[:count].long()].square().sum(0)[absent]
        best, picks = scores.sort(stable=True, descending=True)
        tiles = [
            (source, min(TILE_BYTES, size - tile * TILE_BYTES))
            for pick in picks[best > 0][:GUESSES].tolist()
            for tile, source in enumerate(_tiles_of(host + pick * _stride(host, size), size))
        ]
        spare.tags.zero_()
        for place, (source, tile_bytes) in enumerate(tiles[: spare.room]):
            spare.tiles[place, :tile_bytes] = bytes_at(source, tile_bytes, CPU)
            spare.tags[place] = source
        came = torch.zeros_like(scores).index_fill_(0, followed.last[:count].long(), 1)
        for part in requests.before[:count].tolist():
            odds[part] += LEARNING_RATE * (came - odds[part])
        requests.before[:count] = requests.last[:count]

    @in_plain_mode
    def unpack(
        self, table: Table, request: Request, shape: Shape, source: int, target: int, stream: int
    ) -> None:
        """The packed rows that `gather` has filled."""
        sources = table.steps[: len(request.values), SOURCE].tolist()
        unpacker = unpacker_for(self.device)
        assert unpacker
        unpack, size = unpacker(shape).launch, shape.blocks * BLOCK_BYTES
        for row, was_read in enumerate(sources):
            if was_read or not request.grouped:
                unpack(source + row * shape.size, target + row * size, stream)


def _stride(host: int, row_bytes: int) -> int:
    """From one slice's source to the next."""
    return row_bytes if host > 0 else -torch.int64.itemsize * tiles_in(row_bytes)


def _tiles_of(source: int, row_bytes: int) -> Sequence[int]:
    if source > 0:
        return range(source, source + row_bytes, TILE_BYTES)
    return bytes_at(-source, -_stride(source, row_bytes), CPU).view(torch.int64).tolist()


def _plan(entries: Entries, values: torch.Tensor, grouped: bool, host: int, target: int) -> None:
    table, size, count = entries.table, entries.row_bytes, len(values)
    rows = torch.arange(count, device=CPU)
    if grouped:
        slices, next_rows = rows, torch.full_like(rows, count)
        uses = values.diff(prepend=values.new_zeros(1)).abs()
    else:
        slices = torch.arange(entries.slices, device=CPU)[values]
        same = slices[:, None] == slices
        next_rows = torch.where(same & (rows > rows[:, None]), rows, count).amin(1)
        uses = same.sum(1) * ~same.tril(-1).any(1)  # its first row speaks for a slice
    wanted, names = uses > 0, entries.first + slices

    # However long a prompt is, it counts as one use for each slice.
    total = uses.sum().float().clamp(min=1)
    counted = total.clamp(max=entries.slices)
    table.heat *= 1 - counted * FADING / table.size
    warmth = table.heat[names] + uses * (counted / total)
    table.heat[names[wanted]] = math.inf  # so that none of them is pushed out
    slots = table.slot_of[names].long()
    hit = wanted & (slots >= 0) & (table.owners[slots] == names)
    missed = wanted & ~hit

    owners, every = table.owners.long(), torch.arange(table.size, device=CPU)
    is_held = (owners >= 0) & (table.slot_of[owners.clamp(min=0)] == every)
    cold = torch.where(is_held, table.heat[owners.clamp(min=0)], -1)
    coldest, victims = cold.masked_fill(owners == ABSENT, math.inf).sort(stable=True)
    hottest, rivals = warmth.masked_fill(~missed, -math.inf).sort(stable=True, descending=True)
    wins = int((hottest[: table.size] > MARGIN * coldest[:count]).sum())
    rivals, victims = rivals[:wins], victims[:wins]

    table.heat[names[wanted]] = warmth[wanted]
    table.slot_of[names[rivals]], table.owners[victims] = victims.int(), names[rivals].int()
    table.traffic += size * torch.stack([wanted.sum(), missed.sum()])
    elsewhere = host + slices * _stride(host, size) if host else target + rows * size
    sources = torch.where(hit, table.addresses[slots], elsewhere * missed)
    kept = torch.zeros_like(rows).index_put_((rivals,), table.addresses[victims])
    table.steps[:count] = torch.stack([sources, kept, next_rows, slices], 1)
