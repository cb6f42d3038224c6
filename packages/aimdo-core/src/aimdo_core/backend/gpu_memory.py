"""torch's three allocators, as spilling needs them."""

import gc
from collections.abc import Callable

import torch

from aimdo_core.base.interrupts import Result, then_always
from aimdo_core.base.sizes import MIB
from aimdo_core.torch_compat import internals

from .runtime import Runtime
from .tensor_memory import TensorMemory

# Mapping one costs about the same whatever its size.
PAGE_BYTES = 32 * MIB
# The least that torch takes. Expandable segments map and unmap 20 MiB at a time, which is slow.
_WHOLE_SEGMENTS = "expandable_segments:False,max_split_size_mb:21"


class GpuMemory(TensorMemory):
    _settings: str | None = None  # the program's own, which are those of every device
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

    def stop_splitting(self) -> None:
        if self.caches_blocks and GpuMemory._settings is None:
            settings = internals.allocator_settings()
            given = next(text for name, text in settings.items() if name.endswith("_CONF"))
            expandable = f"expandable_segments:{settings['expandable_segments']}"
            GpuMemory._settings = ",".join(filter(None, (given, expandable)))
            internals.set_allocator_settings(_WHOLE_SEGMENTS)
        self._users.add(self._ordinal)

    def resume_splitting(self) -> None:
        self._users.discard(self._ordinal)
        if GpuMemory._settings is not None and not self._users:
            internals.set_allocator_settings(GpuMemory._settings)
            GpuMemory._settings = None

    def scattered(self) -> list[range]:
        """Any part of an expandable one may be RAM."""
        segments = torch.cuda.memory_snapshot() if self.caches_blocks else []  # type: ignore[no-untyped-call]
        return [
            range(each["address"], each["address"] + each["total_size"])
            for each in segments
            if each["is_expandable"] or 8 * each["allocated_size"] < 7 * each["total_size"]
        ]

    def has_graphs(self) -> bool:
        """Some may be older than aimdo's hooks."""
        kinds = (torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__())
        return any(type(each) in kinds for each in gc.get_referrers(*kinds))

    def is_exhaustion(self, error: RuntimeError) -> bool:
        return isinstance(error, torch.OutOfMemoryError)
