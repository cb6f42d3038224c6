"""The runtime for real GPUs. torch drives every vendor's through the same module."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch

from aimdo_core.base.errors import BackendError, UsageError

from .native import Library
from .plugin import parse_device


class TorchGpu:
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
        uuid = str(torch.cuda.get_device_properties(ordinal).uuid)
        # Some AMD GPUs have none, and two of those must not be taken for one.
        return uuid if len(set(uuid) - {"-"}) > 2 else None

    def prepare(self, ordinal: int, library: Library) -> None:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        # The first kernel and the BLAS library each take much memory, where no hook sees it, and
        # fail on a full card. So they go first. If the card is full already, that is not our error.
        with contextlib.suppress(RuntimeError):
            x = torch.ones(16, 16, dtype=torch.half, device=torch.device("cuda", ordinal))
            torch.nn.functional.linear(x @ x, x, x[0])

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        # The public call builds a Stream object, which costs more than a whole lease.
        return partial(torch._C._cuda_getCurrentRawStream, ordinal)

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
        torch.cuda.empty_cache()
