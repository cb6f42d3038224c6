"""Packs weights on the device, a few at a time, and frees each one's raw bytes as it goes."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import torch

from aimdo_core.backend.native import FILE_FAILED, Library
from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import KIB, MIB, round_up
from aimdo_core.device.device import Device
from aimdo_core.memory.copies import file_span
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

from . import format as layout
from .widening import Packed, Widener

if TYPE_CHECKING:
    from aimdo_core.engine.weight import Weight

# A smaller saving does not pay for the widening.
MOST_PACKED_SHARE = 0.85
# Packing takes about four times a piece in temporaries.
MAX_PIECE_BYTES, DEVICE_PER_PIECE = 64 * MIB, 256
# Uploads, kernels, downloads and freeing RAM then overlap.
MAX_THREADS = 6
# For each thread. Together they take at most a sixty-fourth of the model's size.
MAX_STAGING_BYTES, MODEL_PER_STAGING = 16 * MIB, 64 * MAX_THREADS
# Of the model, and of the device, for the weights that are being packed at once.
MODEL_PER_BACKLOG, DEVICE_PER_BACKLOG = 32, 16
RAM_PER_RESERVE = 16
HUGE_PAGE_BYTES = 2 * MIB


class _HostMemory:
    """In huge pages, which are several times faster to fill and to page-lock."""

    def __init__(self, library: Library, size: int) -> None:
        handle = library.create(library.aimdo_host_buffer_create, size)
        weakref.finalize(self, library.aimdo_host_buffer_destroy, handle).atexit = False
        library.check(library.aimdo_host_buffer_grow(handle, size, 0))
        self._span = (library.aimdo_host_buffer_address(handle), size)

    def bytes(self) -> torch.Tensor:
        return host_bytes_at(*self._span, self)


def _upload(weight: Weight, device: Device) -> torch.Tensor:
    size = round_up(weight.size, layout.BLOCK_BYTES)
    raw = torch.empty(size, dtype=torch.uint8, device=device.torch_device)
    raw[weight.size :] = 0
    library, extent = device.library, weight.extent
    if raw.is_cpu:  # the simulator's tensors are not in its memory
        raw[: weight.size] = weight.read()
        return raw
    target = (raw.data_ptr(), device.current_stream())
    if extent:
        span = file_span(library.aimdo_file_handle(extent.file.handle), extent.offset, extent.size)
        status = library.aimdo_copy_file_to_device(device.handle, ctypes.byref(span), *target)
        if status == FILE_FAILED:
            raise extent.failure()
    else:
        source = weight.host.data_ptr()
        status = library.aimdo_copy_pageable_to_device(device.handle, source, weight.size, *target)
    library.check(status)
    return raw


def _download(packed: torch.Tensor, library: Library, staging: torch.Tensor | None) -> torch.Tensor:
    size = len(packed)
    if size < HUGE_PAGE_BYTES:
        return packed.to("cpu", copy=True)
    host = _HostMemory(library, size).bytes()
    if staging is None:
        return host.copy_(packed)
    for begin in range(0, size, len(staging)):
        piece = packed[begin : begin + len(staging)]
        staging[: len(piece)].copy_(piece)
        ctypes.memmove(host.data_ptr() + begin, staging.data_ptr(), len(piece))
    return host


class _Lane(NamedTuple):
    """What one thread works with."""

    stream: torch.cuda.Stream | None
    staging: torch.Tensor | None


def _new_stream(device: Device) -> torch.cuda.Stream | None:
    if device.torch_device.type == "cpu":
        return None
    return torch.cuda.Stream(device.torch_device)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _lanes(device: Device, model_bytes: int) -> Iterator[deque[_Lane]]:
    """Page-locking each packed weight to download it would keep the driver from launching."""
    each_bytes = min(MAX_STAGING_BYTES, round_up(model_bytes // MODEL_PER_STAGING, 64 * KIB))
    library, size = device.library, MAX_THREADS * each_bytes
    pinned = device.transfers().pinned_host_bytes + device.plan.staging_bytes
    staging = _HostMemory(library, size).bytes()
    locked = pinned + size <= device.budget.pinned_limit and not library.aimdo_host_lock(
        device.handle, staging.data_ptr(), size
    )
    try:
        yield deque(
            _Lane(_new_stream(device), part if locked else None)
            for part in staging.chunk(MAX_THREADS)
        )
    finally:
        if locked:
            library.check(library.aimdo_host_unlock(device.handle, staging.data_ptr()))


class _Packing:
    def __init__(
        self, device: Device, widen: Widener, model_bytes: int, lanes: deque[_Lane]
    ) -> None:
        self._device, self._widen, self._lanes = device, widen, lanes
        piece_bytes = min(MAX_PIECE_BYTES, device.total_bytes // DEVICE_PER_PIECE)
        self._piece_blocks = layout.blocks_for(min(piece_bytes, model_bytes // 64))
        self.backlog_bytes = min(
            model_bytes // MODEL_PER_BACKLOG, device.total_bytes // DEVICE_PER_BACKLOG
        )

    def pack(self, weight: Weight) -> Packed | None:
        device, most_bytes = self._device, int(MOST_PACKED_SHARE * weight.size)
        reserve = device.ram_bytes // RAM_PER_RESERVE if weight.extent else 0
        if device.library.aimdo_available_ram_bytes() < reserve + MAX_THREADS * most_bytes:
            raise ExhaustedError("RAM is short")
        lane = self._lanes.pop()
        try:
            with torch.cuda.stream(lane.stream) if lane.stream else contextlib.nullcontext():
                result = layout.pack(_upload(weight, device), most_bytes, self._piece_blocks)
                if not result:
                    return None
                host = _download(result[0], device.library, lane.staging)
        finally:
            self._lanes.append(lane)
        if weight.extent:
            weight.extent.check_unchanged()
        return Packed(host, result[1], self._widen, weight.extent)


def pack_all(weights: list[Weight], device: Device, widen: Widener) -> None:
    """Needs the lock, and none of them to be placed. Whatever is not packed stays as it is."""
    total_bytes = sum(weight.size for weight in weights)
    pending: deque[tuple[Weight, int, Future[Packed | None]]] = deque()
    with (
        _lanes(device, total_bytes) as lanes,
        ThreadPoolExecutor(MAX_THREADS, "aimdo-packing") as pool,
        Progress("packing weights", total_bytes) as progress,
    ):
        packing = _Packing(device, widen, total_bytes, lanes)

        def finish_oldest() -> None:
            weight, version, future = pending.popleft()
            packed = future.result()
            weight.model.count_bypass(weight.size)
            if weight.host._version == version:  # or another thread has written to it
                weight.take_packed(packed)
            progress.advance(weight.size)

        try:
            for weight in weights:
                while pending and (
                    sum(each.size for each, _, _ in pending) + weight.size > packing.backlog_bytes
                ):
                    finish_oldest()
                pending.append((weight, weight.host._version, pool.submit(packing.pack, weight)))
            while pending:
                finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)
