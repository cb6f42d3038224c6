"""What aimdo asks of torch's side of a device. Each plugin brings one implementation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeVar

from aimdo_core.base.errors import UsageError

from .native import Library
from .tensor_memory import TensorMemory

if TYPE_CHECKING:
    import torch

Kernel = TypeVar("Kernel")
# Makes one stream the current one, for as long as the context lasts.
UseStream = Callable[[], AbstractContextManager[object]]


class Runtime(Protocol):
    """How torch computes on a plugin's devices."""

    # Whether timings on it say anything about speed.
    shows_speed: bool

    def ordinals(self) -> list[int]:
        """Every device that there is. Raises if there is none."""

    def resolve(self, device: object) -> tuple[int, torch.device]:
        """Checks a user's `device` argument, and returns its ordinal and its name in torch."""

    def identity(self, ordinal: int) -> str | None:
        """What every process calls the device, whatever its ordinal there."""

    def prepare(self, ordinal: int, library: Library) -> None:
        """Makes the device ready to be opened."""

    def is_current(self, ordinal: int) -> bool:
        """Whether it is the calling thread's device."""

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        """A fast function for the handle of the calling thread's current stream."""

    def provoke_allocation(self, ordinal: int, unused_stream: int) -> None:
        """Makes the allocator ask the driver for memory, whatever it has cached."""

    def reserved_bytes(self, ordinal: int) -> int:
        """All that torch holds, its cache included."""

    def idle_cache_bytes(self, ordinal: int) -> int: ...

    def empty_cache(self) -> None: ...

    def tensor_memory(self, ordinal: int, unused_stream: int) -> TensorMemory: ...

    def skew_for(self, misalignment: int) -> int:
        """How far past an aligned address a host tensor that was that far past one lies, after
        `.to(the device)`. Kernels' last bits depend on it."""

    def side_stream(self, ordinal: int) -> UseStream:
        """A new stream."""

    def fill(
        self, tensor: torch.Tensor, upload: Callable[[int], None], read: Callable[[], torch.Tensor]
    ) -> None:
        """By having the driver `upload` to its address, or else from what `read` returns."""

    def pick_kernel(self, *, triton: Kernel, reference: Kernel) -> Kernel:
        """The one that the device runs: the second is written in plain torch."""


def parse_device(device: object, kind: str) -> int | None:
    """The index that `device` names among torch's devices of that kind, if it names one."""
    import torch

    if device is None:
        return None
    if isinstance(device, int) and not isinstance(device, bool):
        return device
    try:
        parsed = torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type != kind:
        raise UsageError(f'device={device!r} is not one of ours: pass None, an index or "{kind}"')
    index: int | None = parsed.index
    return index
