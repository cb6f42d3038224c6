"""A device's memory and totals over time, for the report. Bounded: older samples thin out."""

import threading
import time
from typing import NamedTuple, Protocol

from aimdo_core.backend.native import DeviceInfo, TransferInfo

MAX_SAMPLES = 1024
# A sample takes tens of microseconds.
FIRST_INTERVAL_SECONDS = 0.05


class Sample(NamedTuple):
    seconds: float
    aimdo_bytes: int
    torch_bytes: int
    other_bytes: int
    # Running totals, so that dropping a sample loses nothing of them.
    stall_seconds: float
    evicted_bytes_by_cause: tuple[int, ...]


class Gauges(Protocol):
    def info(self) -> DeviceInfo: ...
    def transfers(self) -> TransferInfo: ...
    def spare_bytes(self) -> int: ...
    def torch_bytes(self) -> int | None: ...


class History:
    def __init__(self, device: Gauges) -> None:
        self._device = device
        self._began = self._due_at = self._torch_due_at = time.monotonic()
        self._interval = FIRST_INTERVAL_SECONDS
        self._torch_bytes = 0
        self._samples: list[Sample] = []
        self._lock = threading.Lock()

    def note(self) -> None:
        """For the program's own threads."""
        if time.monotonic() >= self._torch_due_at:
            self._ask_torch()
        self.note_in_background()

    def note_in_background(self) -> None:
        """Keeps torch's last figure. Asking waits for its allocator with the GIL held, and a tool
        such as compute-sanitizer takes the GIL inside driver calls that an allocation waits for."""
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + self._interval
        sample = self._measure()
        with self._lock:
            self._samples.append(sample)
            if len(self._samples) >= MAX_SAMPLES:
                self._thin_out()

    def samples(self) -> list[Sample]:
        """Up to the present."""
        self._device.spare_bytes()  # measures free memory
        self._ask_torch()
        last = self._measure()
        with self._lock:
            return sorted([*self._samples, last])

    def _thin_out(self) -> None:
        first, *rest = self._samples
        pairs = (rest[at : at + 2] for at in range(0, len(rest), 2))
        # A squeeze is what the reader is looking for.
        self._samples = [first, *(min(pair, key=lambda each: each.aimdo_bytes) for pair in pairs)]
        self._interval = max(self._interval, 2 * (rest[-1].seconds - first.seconds) / MAX_SAMPLES)

    def _ask_torch(self) -> None:
        self._torch_due_at = time.monotonic() + FIRST_INTERVAL_SECONDS
        if (size := self._device.torch_bytes()) is not None:
            self._torch_bytes = size

    def _measure(self) -> Sample:
        device = self._device
        info = device.info()
        rest = max(0, info.total_bytes - info.free_bytes - info.held_bytes)
        torch_bytes = min(self._torch_bytes, rest)
        return Sample(
            time.monotonic() - self._began,
            info.held_bytes,
            torch_bytes,
            rest - torch_bytes,
            device.transfers().stall_ns / 1e9,
            tuple(info.evicted_bytes_by_cause),
        )
