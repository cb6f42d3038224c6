"""Packs weights on the device, a few at a time, and frees each one's raw bytes as it goes."""

import ctypes
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from aimdo_core.backend.native import Library
from aimdo_core.backend.runtime import UseStream
from aimdo_core.base import background
from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.interrupts import then_always
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import KIB, MIB, round_up
from aimdo_core.device.device import Device
from aimdo_core.memory.huge_pages import HUGE_PAGE_BYTES, bytes_in_huge_pages
from aimdo_core.sources.source import Source

from . import format as layout
from .packed_source import PackedSource
from .unpacking import Packed, Unpacker

# A smaller saving does not pay for the unpacking.
MOST_PACKED_SHARE = 0.85
# Packing takes about four times a piece in temporaries.
MAX_PIECE_BYTES, DEVICE_PER_PIECE = 64 * MIB, 256
# Uploads, kernels, downloads and freeing RAM then overlap.
MAX_THREADS = 6
# For each thread. Together they take at most a sixty-fourth of the model's size.
MAX_STAGING_BYTES, MODEL_PER_STAGING = 16 * MIB, 64 * MAX_THREADS
# Of the model, and of the device, for the weights that are being packed at once.
MODEL_PER_BACKLOG, DEVICE_PER_BACKLOG = 32, 16


def _upload(source: Source, device: Device) -> torch.Tensor:
    size = round_up(source.size, layout.BLOCK_BYTES)
    raw = torch.empty(size, dtype=torch.uint8, device=device.torch_device)
    raw[source.size :] = 0
    source.fill(device, raw[: source.size])
    return raw


def _download(packed: torch.Tensor, library: Library, staging: torch.Tensor | None) -> torch.Tensor:
    size = len(packed)
    if size < HUGE_PAGE_BYTES:
        return packed.to("cpu", copy=True)
    host = bytes_in_huge_pages(library, size)
    if staging is None:
        return host.copy_(packed)
    for begin in range(0, size, len(staging)):
        piece = packed[begin : begin + len(staging)]
        staging[: len(piece)].copy_(piece)
        ctypes.memmove(host.data_ptr() + begin, staging.data_ptr(), len(piece))
    return host


class _Lane(NamedTuple):
    """What one thread works with."""

    use_stream: UseStream
    staging: torch.Tensor | None


def _with_lanes(device: Device, model_bytes: int, use: Callable[[deque[_Lane]], None]) -> None:
    """Page-locking each packed weight to download it would keep the driver from launching."""
    each_bytes = min(MAX_STAGING_BYTES, round_up(model_bytes // MODEL_PER_STAGING, 64 * KIB))
    library, size = device.library, MAX_THREADS * each_bytes
    staging = bytes_in_huge_pages(library, size)
    locked = False

    # Both run in the background, where Ctrl-C cannot come between the call and the flag.
    def lock() -> None:
        nonlocal locked
        locked = not library.aimdo_host_lock(device.handle, staging.data_ptr(), size)

    def unlock() -> None:
        nonlocal locked
        if locked:
            library.call("host_unlock", device.handle, staging.data_ptr())
            locked = False

    def run() -> None:
        if size <= device.lockable_bytes():
            background.wait_for(lock)
        parts = [part if locked else None for part in staging.chunk(MAX_THREADS)]
        use(deque(_Lane(device.runtime.side_stream(device.ordinal), part) for part in parts))

    then_always(run, partial(background.wait_for, unlock))


class _Packing:
    def __init__(
        self, device: Device, unpack: Unpacker, model_bytes: int, lanes: deque[_Lane]
    ) -> None:
        self._device, self._unpack, self._lanes = device, unpack, lanes
        piece_bytes = min(MAX_PIECE_BYTES, device.total_bytes // DEVICE_PER_PIECE)
        self._piece_blocks = layout.blocks_for(min(piece_bytes, model_bytes // 64))
        self.backlog_bytes = min(
            model_bytes // MODEL_PER_BACKLOG, device.total_bytes // DEVICE_PER_BACKLOG
        )

    def pack(self, source: Source, rows: int) -> PackedSource | None:
        device, most_bytes = self._device, int(MOST_PACKED_SHARE * source.size)
        if device.library.aimdo_available_ram_bytes() < MAX_THREADS * most_bytes:
            raise ExhaustedError("RAM is short")
        lane = self._lanes.pop()
        try:
            with lane.use_stream():
                result = layout.pack(_upload(source, device), most_bytes, self._piece_blocks)
                if result and rows > 1:
                    result = layout.in_rows(*result, rows)
                if not result or len(result[0]) > most_bytes:
                    return None
                host = _download(result[0], device.library, lane.staging)
        finally:
            self._lanes.append(lane)
        source.check_unchanged()
        return PackedSource(Packed(host, result[1], self._unpack), source, device)


def pack_all(
    sources: deque[tuple[Source, int]],
    model_bytes: int,
    device: Device,
    unpack: Unpacker,
    install: Callable[[PackedSource | None], None],
) -> None:
    """Each source comes with its number of rows. Empties `sources`, so that each can be freed once
    `install` has had its packed form: in their order, with None for one that would not shrink."""
    total_bytes = sum(source.size for source, _ in sources)

    def use(lanes: deque[_Lane]) -> None:
        _pack_in_order(sources, _Packing(device, unpack, model_bytes, lanes), install, total_bytes)

    _with_lanes(device, model_bytes, use)


def _pack_in_order(
    sources: deque[tuple[Source, int]],
    packing: _Packing,
    install: Callable[[PackedSource | None], None],
    total_bytes: int,
) -> None:
    pending: deque[tuple[int, Future[PackedSource | None]]] = deque()
    with (
        ThreadPoolExecutor(MAX_THREADS, "aimdo-packing") as pool,
        Progress("packing weights", total_bytes) as progress,
    ):

        def finish_oldest() -> None:
            size, future = pending.popleft()
            install(future.result())
            progress.advance(size)

        try:
            while sources:
                size = sources[0][0].size
                while pending and sum(each for each, _ in pending) + size > packing.backlog_bytes:
                    finish_oldest()
                pending.append((size, pool.submit(packing.pack, *sources.popleft())))
            while pending:
                finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)
