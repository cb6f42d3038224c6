"""The runtime for real GPUs. torch drives every vendor's through the same module."""

import contextlib
from collections.abc import Callable
from functools import cached_property, partial

import torch

from aimdo_core.base.errors import BackendError, UsageError
from aimdo_core.torch_compat import internals

from .gpu_memory import GpuMemory
from .native import Library
from .runtime import Kernel, UseStream, parse_device


class TorchGpu:
    shows_speed = True
    _is_capturing: Callable[[], object] = bool

    def ordinals(self) -> list[int]:
        if not torch.cuda.is_available():
            raise BackendError(
                "torch finds no GPU. Check the driver and the variables that hide devices, "
                "or set AIMDO_BACKEND=sim to use the simulator."
            )
        return list(range(torch.cuda.device_count()))

    def resolve(self, device: object) -> tuple[int, torch.device]:
        count = len(self.ordinals())
        ordinal = parse_device(device, "cuda")
        if ordinal is None:
            ordinal = torch.cuda.current_device()
        if not 0 <= ordinal < count:
            raise UsageError(f"there is no GPU {ordinal}: choose from 0 to {count - 1}")
        return ordinal, torch.device("cuda", ordinal)

    def identity(self, ordinal: int) -> str | None:
        # Where two GPUs can have the same, the plugin adds their place on the bus.
        return str(torch.cuda.get_device_properties(ordinal).uuid)

    def prepare(self, ordinal: int, library: Library) -> None:
        self._is_capturing = library.aimdo_capture_active
        torch.cuda.init()  # type: ignore[no-untyped-call]
        # The first kernel and the BLAS library each take much memory, where no hook sees it, and
        # fail on a full card. So they go first. If the card is full already, that is not our error.
        with contextlib.suppress(RuntimeError):
            x = torch.ones(16, 16, dtype=torch.half, device=torch.device("cuda", ordinal))
            torch.nn.functional.linear(x @ x, x, x[0])

    @cached_property
    def _current_device(self) -> Callable[[], int]:
        return internals.current_device_getter()  # which a CPU build lacks

    def is_current(self, ordinal: int) -> bool:
        return self._current_device() == ordinal

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        return partial(internals.raw_stream_getter(), ordinal)

    def provoke_allocation(self, ordinal: int, unused_stream: int) -> None:
        # Caches are kept per stream, so one that torch never allocates on always misses.
        stream = torch.cuda.ExternalStream(unused_stream, ordinal)  # type: ignore[no-untyped-call]
        with torch.cuda.device(ordinal):
            with torch.cuda.stream(stream):
                torch.empty(1, device=stream.device)
            self.empty_cache()

    def reserved_bytes(self, ordinal: int) -> int:
        figures = torch.cuda.memory_stats_as_nested_dict(ordinal)
        return int(figures["reserved_bytes"]["all"]["current"])

    def idle_cache_bytes(self, ordinal: int) -> int:
        figures = torch.cuda.memory_stats_as_nested_dict(ordinal)
        reserved, allocated = figures["reserved_bytes"], figures["allocated_bytes"]
        return int(reserved["all"]["current"] - allocated["all"]["current"])

    def empty_cache(self) -> None:
        if not self._is_capturing():  # which cudaMallocAsync would spoil, and others ignore
            torch.cuda.empty_cache()

    def tensor_memory(self, ordinal: int, unused_stream: int) -> GpuMemory:
        return GpuMemory(self, ordinal, unused_stream)

    def skew_for(self, misalignment: int) -> int:
        return 0

    def side_stream(self, ordinal: int) -> UseStream:
        return partial(torch.cuda.stream, torch.cuda.Stream(ordinal))  # type: ignore[no-untyped-call]

    def fill(
        self, tensor: torch.Tensor, upload: Callable[[int], None], read: Callable[[], torch.Tensor]
    ) -> None:
        upload(tensor.data_ptr())

    def pick_kernel(self, *, triton: Kernel, reference: Kernel) -> Kernel:
        return triton
