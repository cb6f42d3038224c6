"""What a plugin's entry point provides."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from aimdo_core.base.errors import BackendError, UsageError

from .native import Library

if TYPE_CHECKING:
    import torch


class Runtime(Protocol):
    """How torch computes on a plugin's devices."""

    def ordinals(self) -> list[int]:
        """Every device that there is. Raises if there is none."""

    def resolve(self, device: object) -> tuple[int, torch.device]:
        """Checks a user's `device` argument, and returns its ordinal and its name in torch."""

    def identity(self, ordinal: int) -> str | None:
        """What every process calls the device, whatever its ordinal there."""

    def prepare(self, ordinal: int, library: Library) -> None:
        """Makes the device ready to be opened."""

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        """A fast function for the handle of the calling thread's current stream."""

    def provoke_allocation(self, ordinal: int, unused_stream: int) -> None:
        """Makes the allocator ask the driver for memory, whatever it has cached."""

    def reserved_bytes(self, ordinal: int) -> int:
        """All that torch holds, its cache included."""

    def idle_cache_bytes(self, ordinal: int) -> int: ...

    def empty_cache(self) -> None: ...


@dataclass(frozen=True)
class Plugin:
    """A back end. `name` and `version` are public."""

    name: str
    version: str
    _library_path: Path = field(repr=False)
    _make_runtime: Callable[[], Runtime] = field(repr=False)
    # For people: from the runtime's version number, and from a device's architecture.
    _runtime_name: Callable[[int], str | None] = field(repr=False, default=lambda version: None)
    _generation: Callable[[str], str | None] = field(repr=False, default=lambda architecture: None)

    @cached_property
    def _library(self) -> Library:
        return Library(self._library_path)

    @cached_property
    def _runtime(self) -> Runtime:
        try:
            return self._make_runtime()
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise BackendError("aimdo needs torch 2.8 or later: see pytorch.org") from error


def library_beside(package_file: str) -> Path:
    folder = Path(package_file).parent
    return folder / (f"{folder.name}.dll" if os.name == "nt" else f"lib{folder.name}.so")


def torch_gpu() -> Runtime:
    from .gpu_runtime import TorchGpu

    return TorchGpu()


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
