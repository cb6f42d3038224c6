"""The part of a runtime that follows from computing with CPU tensors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from aimdo_core.backend.runtime import Kernel, UseStream
from aimdo_core.backend.tensor_memory import TensorMemory

if TYPE_CHECKING:
    import torch


class _Uncounted(TensorMemory):
    pass


class HostCompute:
    shows_speed = False

    def is_current(self, ordinal: int) -> bool:
        return True

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        return lambda: 0

    def side_stream(self, ordinal: int) -> UseStream:
        return nullcontext

    def tensor_memory(self, ordinal: int, unused_stream: int) -> TensorMemory:
        return _Uncounted()

    def skew_for(self, misalignment: int) -> int:
        """`.to("cpu")` leaves a tensor where it is, such as at an odd place in a mapped file."""
        return misalignment

    def fill(
        self, tensor: torch.Tensor, upload: Callable[[int], None], read: Callable[[], torch.Tensor]
    ) -> None:
        tensor.copy_(read())  # it is not in the simulated device's memory

    def pick_kernel(self, *, triton: Kernel, reference: Kernel) -> Kernel:
        return reference
