"""torch's three allocators, as spilling needs them."""

import gc
import re
from collections.abc import Callable

import torch

from aimdo_core.base.interrupts import Result, then_always
from aimdo_core.base.sizes import MIB
from aimdo_core.torch_compat import internals

from .runtime import Runtime
from .tensor_memory import TensorMemory

# Mapping one costs the same whatever its size. Half of this made a video model 7% slower, and
# twice this gained 1%.
PAGE_BYTES = 64 * MIB
LEAST_GAP_BYTES = 32 * MIB  # that is worth emptying a segment for
_EXPANDABLE = re.compile(r",?\s*expandable_segments\s*:\s*\w+")


class GpuMemory(TensorMemory):
    _settings: str | None = None  # the program's others, which are those of every device
    _users: set[int] = set()  # noqa: RUF012

    def __init__(self, runtime: Runtime, ordinal: int, unused_stream: int) -> None:
        self._runtime, self._ordinal = runtime, ordinal
        self._stream = torch.cuda.ExternalStream(unused_stream, ordinal)  # type: ignore[no-untyped-call]
        self.caches_blocks = torch.cuda.get_allocator_backend() == "native"
        # Another GPU's kernels could not reach them, as they can the driver's own allocations.
        others = (each for each in runtime.ordinals() if each != ordinal)
        if not any(torch.cuda.can_device_access_peer(each, ordinal) for each in others):
            self.page_bytes = PAGE_BYTES

    def is_vram(self, address: int) -> bool:
        return True

    def idle_bytes(self) -> int:
        return self._runtime.idle_cache_bytes(self._ordinal)

    def past_cache(self, allocate: Callable[[], Result]) -> Result:
        """Caches are kept per stream."""
        own, current = torch.cuda.current_stream(self._ordinal), torch.cuda.current_stream()

        def aside() -> Result:
            torch.cuda.set_stream(self._stream)
            return allocate()

        # Setting a stream sets the device too.
        return then_always(aside, lambda: list(map(torch.cuda.set_stream, (own, current))))

    def begin_spilling(self) -> None:
        """Only a whole segment can be served from RAM, so expandable ones are turned off.

        `max_split_size_mb` would be useful too, but must never change while tensors live: torch
        then frees a segment of which only a part is idle."""
        given, is_expandable = internals.allocator_settings() if self.caches_blocks else ("", False)
        if is_expandable:
            GpuMemory._settings = _EXPANDABLE.sub("", given).strip(", ")
            self._set_expandable(False)
        self._users.add(self._ordinal)

    def end_spilling(self) -> None:
        self._users.discard(self._ordinal)
        if GpuMemory._settings is not None and not self._users:
            self._set_expandable(True)
            GpuMemory._settings = None

    def _set_expandable(self, is_on: bool) -> None:
        internals.set_allocator_settings(
            ",".join(filter(None, (self._settings, f"expandable_segments:{is_on}")))
        )

    def scattered(self) -> list[range]:
        """Any part of an expandable one may be RAM."""
        segments = torch.cuda.memory_snapshot() if self.caches_blocks else []  # type: ignore[no-untyped-call]
        return [
            range(each["address"], each["address"] + each["total_size"])
            for each in segments
            if each["is_expandable"]
            or each["total_size"] - each["allocated_size"]
            > max(LEAST_GAP_BYTES, each["total_size"] // 4)
        ]

    def has_graphs(self) -> bool:
        """Some may be older than aimdo's hooks."""
        kinds = (torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__())
        return any(type(each) in kinds for each in gc.get_referrers(*kinds))

    def is_exhaustion(self, error: RuntimeError) -> bool:
        return isinstance(error, torch.OutOfMemoryError)
