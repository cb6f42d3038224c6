"""Chooses the cache's kernels. A compiler that is wrong for this GPU must not change a result."""

import functools
from concurrent.futures import Executor
from itertools import cycle

import torch

from aimdo_core.base import background
from aimdo_core.device.device import Device
from aimdo_core.packing import format as layout
from aimdo_core.packing.unpacking import hard_example, if_it_works
from aimdo_core.sources.ram import Ram
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.triton_support import require_triton

from .locked_copy import lock_source
from .reference import Kernels
from .table import TILE_ALIGNMENT, Entries, Request, Requests, Spare, Table, list_tiles

SLICES, SLOTS, SPARE_TILES = 7, 3, 5
# Misses, repeats, hits beside misses, and slices that push others out.
_LISTS = ([1, 4, 1], [4, 6, 0, 1], [6, 6, 6, 2], [2, 6, 2, 2, 5], [0, 1, 2, 3, 4, 5, 6])
_GROUPS = ([0, 0, 9, 9, 9, 10, 40], [5, 5, 5, 90, 90, 91, 91])

_reads_locked_memory: dict[Kernels, bool] = {}


def check(kernels: Kernels) -> None:
    """Sends packed slices through a small cache, and compares what comes out. The weight is
    taken to follow itself. Every other request reads it as it would lie in a file."""
    device, stream = kernels.device.torch_device, kernels.device.current_stream()
    raw = hard_example().view(SLICES, -1)
    whole = layout.pack(raw.flatten(), 2 * raw.numel(), 1024)
    assert whole
    packed, shape = layout.in_rows(*whole, SLICES)
    host, slots = packed.to(device), torch.zeros_like(packed, device=device)
    traffic = torch.zeros(2, dtype=torch.int64, device=kernels.table_device)
    table = Table(range(0, len(slots), shape.size), slots.data_ptr(), shape.size, traffic)
    table.use_slots_below(SLOTS * shape.size)
    entries, wanted = Entries(table, 0, SLICES, shape.size), 0
    requests = Requests(SLICES, SLICES, kernels.table_device)
    spare, guessed = Spare(SPARE_TILES, kernels.table_device), 0
    skewed = torch.cat([host[:TILE_ALIGNMENT], host])
    tiles = list_tiles([0], [skewed.data_ptr() + TILE_ALIGNMENT], SLICES, shape.size).to(device)
    addresses = cycle([host.data_ptr(), -tiles.data_ptr()])
    for values, address in zip((*_LISTS, *_GROUPS, *_LISTS), addresses, strict=False):
        request = Request(torch.tensor(values, dtype=torch.int32, device=device), values in _GROUPS)
        if kernels.check_indices and address < 0 and not request.grouped:
            request = Request(request.values.long() - SLICES * (request.values % 2), False)
        stored = host.new_zeros(len(values), shape.size)
        target = host.new_zeros(len(values), raw.shape[1])
        kernels.plan(entries, request, address, stored.data_ptr(), stream)
        kernels.gather(entries, len(values), stored.data_ptr(), stream, requests, spare)
        kernels.guess(requests, requests, entries, len(values), address, spare, stream)
        guessed += int(spare.tags.count_nonzero())
        kernels.unpack(table, request, shape, stored.data_ptr(), target.data_ptr(), stream)
        if request.grouped:
            used = request.values.cpu().diff(prepend=raw.new_zeros(1)) > 0
            expected, wanted = raw * used[:, None], wanted + int(used.sum())
        else:
            expected, wanted = raw[values], wanted + len(set(values))
        if not torch.equal(target.cpu(), expected):
            raise RuntimeError("they gave wrong bytes in a test")
    if not (guessed and 0 < int(traffic[1]) < int(traffic[0]) == wanted * shape.size):
        raise RuntimeError("they kept nothing in a test")


def reads_locked_memory(kernels: Kernels, workers: Executor) -> bool:
    """Tries them on some, since under Windows and WSL it has another address on the device. False
    too while none can be had."""
    if kernels.read_host_memory and kernels not in _reads_locked_memory:
        is_right = _gathers_from_locked_memory(kernels, workers)
        if is_right is None:
            return False
        _reads_locked_memory[kernels] = is_right
        background.catch_up()  # which unlocks it
    return _reads_locked_memory.get(kernels, True)


def why_not_locked(kernels: Kernels) -> str:
    if _reads_locked_memory.get(kernels, True):
        return kernels.device.locking_advice()
    return "this GPU's kernels cannot read page-locked RAM correctly"


@in_plain_mode
def _gathers_from_locked_memory(kernels: Kernels, workers: Executor) -> bool | None:
    """Past a cache that has no memory."""
    device, raw = kernels.device, hard_example()
    if not (locked := lock_source(device, Ram(raw), workers)):
        return None
    target, size = torch.zeros_like(raw, device=device.torch_device), len(raw) // SLICES
    traffic = torch.zeros(2, dtype=torch.int64, device=kernels.table_device)
    entries = Entries(Table(range(0, len(raw), size), 0, size, traffic), 0, SLICES, size)
    request = Request(torch.arange(SLICES, dtype=torch.int32, device=target.device), False)
    kernels.plan(entries, request, locked.address, target.data_ptr(), device.current_stream())
    kernels.gather(entries, SLICES, target.data_ptr(), device.current_stream())
    return torch.equal(target.cpu(), raw)


def _in_triton(device: Device) -> Kernels:
    require_triton(device.torch_device)
    from . import kernels

    built = kernels.Kernels(device)
    check(built)
    return built


@functools.cache
@in_plain_mode
def kernels_for(device: Device) -> Kernels:
    return if_it_works(
        lambda: device.runtime.pick_kernel(triton=_in_triton, reference=Kernels)(device),
        "the kernels for routed experts cannot run here ({}), so every layer waits for the host to "
        "send its experts, and cannot be captured in a graph",
    ) or Kernels(device)
