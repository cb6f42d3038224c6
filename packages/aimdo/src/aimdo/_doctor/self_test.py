"""Tests, on a real device, for the faults in which every driver call succeeds."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

import aimdo
from aimdo_core.base.sizes import MIB, format_size
from aimdo_core.device.device import Device

from .findings import Check, DeviceFinding

MIN_ROOM_BYTES = 64 * MIB
# Large beside what a desktop allocates meanwhile, and small beside any card.
MAX_TEST_BYTES = 256 * MIB
FRESH_PAGES = 24
SETTLE_MS_TO_TRY = (5, 20, 100)
EVICTION_TRIES = 3
# Windows gives memory back a moment later.
EVICTION_WAIT_SECONDS = 1.0
LAYERS = 16
WARM_UP_PASSES, TIMED_PASSES = 3, 5
UPDATE = "Update torch and the GPU's driver; if that does not help, report this output."
WITHOUT_MAPPING = f"{UPDATE} Meanwhile, set AIMDO_VIRTUAL_MEMORY=0."
DO_NOT_USE = f"Do not use aimdo on this device. {UPDATE}"


class SelfTest:
    def __init__(self, device: Device, finding: DeviceFinding) -> None:
        self._device = device
        self._finding = finding
        self._test_bytes = 0

    def run(self) -> Iterator[Check]:
        with self._limit(self._device.total_bytes):
            room = self._device.spare_bytes()
            if room < MIN_ROOM_BYTES:
                detail = f"only {format_size(room)} is free beyond the headroom, too little to test"
                yield Check("room", False, detail, "Close other programs, or lower AIMDO_HEADROOM.")
                return
            self._test_bytes = min(MAX_TEST_BYTES, room // 8 // MIB * MIB * 2)
            if self._device.virtual_memory:  # these two are its faults
                yield self._check_eviction()  # first, since a leak would starve the others
                yield self._check_writes()
        yield self._check_hooks()
        yield self._check_streaming()

    @contextmanager
    def _limit(self, vram_limit: int) -> Iterator[None]:
        aimdo.configure(vram_limit=vram_limit)
        try:
            yield
        finally:
            aimdo.configure(vram_limit=None)

    def _evict_once(self) -> tuple[int, int]:
        """The bytes evicted, and the bytes freed while their addresses were still reserved."""
        with aimdo.VBAR(self._test_bytes, self._device.ordinal) as vbar:
            with vbar.pinned(0, vbar.size):
                held, before = vbar.resident_bytes, self._device.free_bytes()
            vbar._native.set_watermark(0)
            deadline = time.monotonic() + EVICTION_WAIT_SECONDS
            while (
                freed := self._device.free_bytes() - before
            ) < held and time.monotonic() < deadline:
                time.sleep(0.02)
            return held, max(freed, 0)

    def _check_eviction(self) -> Check:
        for _ in range(EVICTION_TRIES):
            held, freed = self._evict_once()
            detail = f"evicting {format_size(held)} freed {format_size(freed)}"
            if held and freed >= 0.75 * held:
                return Check("eviction", True, detail)
        if not held:
            return Check("eviction", False, "the driver would not map any memory", WITHOUT_MAPPING)
        cause = "The driver keeps what is unmapped, unless another program took it."
        return Check("eviction", False, detail, f"{cause} {WITHOUT_MAPPING}")

    def _lost_writes(self) -> int:
        """Writes to each page as soon as it is mapped: by a kernel, and then by an upload."""
        device = self._device
        size = device.granularity
        count = min(FRESH_PAGES, self._test_bytes // size)
        # So that the first write does not wait for its kernel to load.
        torch.empty(size, dtype=torch.uint8, device=device.torch_device).fill_(1)
        lost = 0
        for index in range(count):
            with aimdo.VBAR(size, device.ordinal) as vbar, vbar.pinned(0, size):
                lost += not vbar.tensor(0, size).fill_(index + 1).cpu().eq(index + 1).all()
        weights = nn.ParameterList(torch.full((size // 4,), i + 1.0) for i in range(count))
        aimdo.offload(weights.requires_grad_(False), device.ordinal)
        lost += sum(not w.clone().cpu().eq(i + 1).all() for i, w in enumerate(weights))
        aimdo.restore(weights)
        return lost

    def _check_writes(self) -> Check:
        lost = self._lost_writes()
        if not lost:
            return Check("writes", True, "fresh mappings keep what is written to them at once")
        device, remedy = self._device, WITHOUT_MAPPING
        settle_ns = device.traits().settle_ns
        for delay_ms in SETTLE_MS_TO_TRY:
            device.set_settle(delay_ms * 1_000_000)
            if delay_ms * 1_000_000 > settle_ns and not self._lost_writes():
                remedy = f"Set AIMDO_SETTLE_MS={delay_ms}, with which none was lost."
                break
        # The later checks go on with that delay, so that they show only faults of their own.
        return Check("writes", False, f"{lost} writes to fresh mappings were lost", remedy)

    def _check_hooks(self) -> Check:
        if self._device.hooks_fire():
            return Check("hooks", True, "torch's allocations are seen before they happen")
        remedy = (
            "Remove any custom allocator. Otherwise aimdo still works, if AIMDO_HEADROOM covers "
            "the activations of one layer; please report this output."
        )
        return Check("hooks", False, "torch's allocations are not seen", remedy)

    @torch.no_grad()
    def _check_streaming(self) -> Check:
        target = self._device.torch_device
        width = int((self._test_bytes / LAYERS / 4) ** 0.5) // 64 * 64
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
        x = torch.randn(1, width).to(target)
        expected = copy.deepcopy(model).to(target)(x)
        with self._limit(self._test_bytes // 4):
            aimdo.offload(model, self._device.ordinal)
            try:
                same = [torch.equal(model(x), expected) for _ in range(WARM_UP_PASSES)]
                started, before = time.perf_counter(), aimdo.stats(model).uploaded_bytes
                outputs = [model(x) for _ in range(TIMED_PASSES)]
                same += [torch.equal(output, expected) for output in outputs]
                seconds = time.perf_counter() - started
                streamed = aimdo.stats(model).uploaded_bytes - before
            finally:
                aimdo.restore(model)
        if self._device.runtime.shows_speed:
            self._finding.bus_bytes_per_second = streamed / seconds
        if all(same):
            return Check("streaming", True, "a streamed model gives the plain model's output")
        return Check("streaming", False, "a streamed model gives a wrong output", DO_NOT_USE)
