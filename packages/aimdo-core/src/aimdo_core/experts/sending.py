"""Uploads that the host directs: for prompts, and for weights that kernels cannot reach."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby

import torch

from aimdo_core.backend.runtime import UseStream
from aimdo_core.base import background
from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.sizes import MIB
from aimdo_core.device.device import Device
from aimdo_core.sources.ram import Ram
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import bytes_at

from .locked import Locked
from .locked_copy import LockedCopy, lock_source
from .table import Entries

# A copy of this size takes twenty times as long as starting it and waiting for it.
PROBE_BYTES, PROBES = 16 * MIB, 3


def _runs(moves: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """The first slice, the first row and the length of each."""
    for _, run in groupby(enumerate(moves), lambda pair: [each - pair[0] for each in pair[1]]):
        neighbours = [move for _, move in run]
        yield *neighbours[0], len(neighbours)


class Sender:
    """For one weight."""

    def __init__(self, device: Device, source: Source, locked: Locked | None) -> None:
        self._device, self._source = device, source
        self.locked = locked if locked and locked.may_be_read() else None

    @in_plain_mode
    def send(self, moves: Iterable[tuple[int, int]], row_bytes: int, target: int) -> None:
        """Queues each slice for its row, on the current stream."""
        device, moves = self._device, list(moves)
        for first, row, count in _runs(moves):
            span = (first * row_bytes, count * row_bytes)
            place = bytes_at(target + row * row_bytes, span[1], device.torch_device)
            device.runtime.fill(place, partial(self._upload, *span), partial(self._read, *span))
        if self.locked and not self.locked.may_be_read(queued=True):
            self.locked = None
            self.send(moves, row_bytes, target)

    def _upload(self, begin: int, size: int, address: int) -> None:
        device = self._device
        if not self.locked:
            self._source.upload(device, address, begin, size)
            return
        for piece, piece_bytes in self.locked.pieces(begin, size):
            rest = (piece, piece_bytes, address, device.current_stream())
            device.library.call("copy_host_to_device", device.handle, *rest)
            address += piece_bytes

    def _read(self, begin: int, size: int) -> torch.Tensor:
        if isinstance(self.locked, LockedCopy):
            return self.locked.host[begin : begin + size]
        values = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._source.read_stored(begin, size, values.data_ptr())
        return values


def seconds_behind(device: Device, began_at: float) -> tuple[float, float]:
    """How long the device now takes to finish its work, and how long it then is since that time."""
    queued_at = time.perf_counter()
    device.wait()
    now = time.perf_counter()
    return now - queued_at, now - began_at


def crossing_seconds(device: Device, size: int) -> float:
    """How long the bus takes for that many bytes, or 0 while there is no room to find out."""
    try:
        return size and size / bus_bytes_per_second(device)
    except (torch.OutOfMemoryError, ExhaustedError):
        return 0


@cache
@in_plain_mode
def bus_bytes_per_second(device: Device) -> float:
    """From page-locked RAM, if some can be had."""
    source = Ram(torch.zeros(PROBE_BYTES, dtype=torch.uint8, device="cpu"))
    target, times = source.host.to(device.torch_device, copy=True), []
    with ThreadPoolExecutor(1) as workers:
        sender = Sender(device, source, lock_source(device, source, workers))
    for _ in range(PROBES):
        device.wait()
        began = time.perf_counter()
        sender.send([(0, 0)], PROBE_BYTES, target.data_ptr())
        device.wait()
        times.append(time.perf_counter() - began)
    return PROBE_BYTES / min(times)


@cache
def side_stream_of(device: Device) -> UseStream:
    return device.runtime.side_stream(device.ordinal)


@cache
def _sending_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "aimdo-sending")


class Prefetch:
    """A weight's absent slices, on their way to their rows while the one before it is in use."""

    def __init__(self, device: Device, entries: Entries, rows: torch.UntypedStorage) -> None:
        self._device, self.entries = device, entries
        self.stream = device.current_stream()
        self.sent: set[int] = set()
        self._side = self.stream
        self._sending: Future[None] | None = None
        self._rows = held = [rows]

        def let_go() -> None:
            if held:  # torch would hand its memory out again, while uploads still write there
                device.wait()
                held.clear()

        background.after_collection(self, let_go)

    @property
    def rows(self) -> torch.UntypedStorage:
        return self._rows[0]

    def send(self, sender: Sender, slices: list[int]) -> None:
        """Nothing that is queued may still use its memory."""
        if sender.locked:
            self._send(sender, slices)
        else:  # as in a first pass, when it takes the host as long as it does the bus
            self._sending = _sending_thread().submit(self._send, sender, slices)
        self.sent = set(slices)

    def _send(self, sender: Sender, slices: list[int]) -> None:
        with side_stream_of(self._device)():
            self._side = self._device.current_stream()
            moves = zip(slices, slices, strict=True)
            sender.send(moves, self.entries.row_bytes, self.rows.data_ptr())

    def arrive(self) -> None:
        """For what is queued from now on."""
        if self._sending:
            self._sending.result()
        self._device.order_streams(self.stream, self._side)
        self._rows.clear()


class Prefill:
    """A pass that reads nearly all of each weight in turn, as a prompt's does."""

    def __init__(self) -> None:
        self.expected: Entries | None = None
        self.prefetch: Prefetch | None = None

    def end(self) -> None:
        self.expected = self.prefetch = None
