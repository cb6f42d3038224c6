"""Runs PyTorch models that do not fit in VRAM, at close to the speed of models that do.

Importing this package never raises, imports no torch and touches no GPU.
"""

from __future__ import annotations

from types import EllipsisType as _Unchanged
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any
from typing import Protocol as _Protocol
from typing import TypeVar as _TypeVar
from typing import overload as _overload

import aimdo_core as _core
from aimdo_core.backend.discovery import backend
from aimdo_core.backend.plugin import runtime_of as _runtime_of
from aimdo_core.base.errors import (
    AimdoError,
    ArgumentTypeError,
    BackendError,
    CaptureError,
    CheckpointError,
    DriverError,
    ExhaustedError,
    ReportError,
    UsageError,
)
from aimdo_core.device import registry as _registry
from aimdo_core.device import settings as _settings
from aimdo_core.diagnostics import stats as _stats
from aimdo_core.diagnostics.stats import Stats
from aimdo_core.memory import vbar as _vbar

if _TYPE_CHECKING:
    from os import PathLike

    import torch

__all__ = [
    "VBAR",
    "AimdoError",
    "ArgumentTypeError",
    "BackendError",
    "CaptureError",
    "CheckpointError",
    "DriverError",
    "ExhaustedError",
    "ReportError",
    "Stats",
    "UsageError",
    "backend",
    "configure",
    "load",
    "offload",
    "report",
    "restore",
    "stats",
]
__version__ = _core.VERSION

_Target = _TypeVar("_Target")
_Loaded_co = _TypeVar("_Loaded_co", covariant=True)


class _Pretrained(_Protocol[_Loaded_co]):
    def from_pretrained(self, *args: _Any, **kwargs: _Any) -> _Loaded_co: ...


class _Loader(_Protocol[_Loaded_co]):
    def __call__(self, *args: _Any, **kwargs: _Any) -> _Loaded_co: ...


@_overload
def load(
    loader: _Pretrained[_Target],
    /,
    *args: object,
    device: torch.device | str | int | None = None,
    compress: bool | None = None,
    **kwargs: object,
) -> _Target: ...
@_overload
def load(
    loader: _Loader[_Target],
    /,
    *args: object,
    device: torch.device | str | int | None = None,
    compress: bool | None = None,
    **kwargs: object,
) -> _Target: ...
def load(
    loader: object,
    /,
    *args: object,
    device: torch.device | str | int | None = None,
    compress: bool | None = None,
    **kwargs: object,
) -> object:
    """Loads a model or a pipeline with its own library, and returns it offloaded.

    Weights that the loader only renames, copies, stacks or concatenates stay in their files, so
    the model may be larger than RAM. `device` and `compress` are as for `offload`.

    Args:
        loader: a class with `from_pretrained`, or any callable that returns a model or a pipeline.
            It gets all the other arguments.
    """
    _runtime_of(backend())  # says what to install if torch is missing
    from aimdo_core.loading.load import load

    return load(loader, args, kwargs, device, compress)


def offload(
    target: _Target,
    device: torch.device | str | int | None = None,
    *,
    checkpoint: str | PathLike[str] | None = None,
    compress: bool | None = None,
) -> _Target:
    """Makes a module, a pipeline or a list of those run on the GPU, fitting or not. Returns it.

    Use it in place of `.to(device)`. Weights stay on the GPU while there is room, and stream from
    host memory when there is not. Calling it again takes in parameters added since.
    It takes over from accelerate's and diffusers' offload.

    Args:
        checkpoint: a safetensors file, a sharded index or a model's folder, which fills a model
            built on the meta device. Weights are then read from it, with no copy in RAM.
        compress: whether to hold bfloat16 weights packed into about 70% of their size, so that
            more stay and the rest move faster. None packs when that pays, and True as soon as the
            model does not fit. Results are the same.
    """
    _runtime_of(backend())  # says what to install if torch is missing
    from aimdo_core.loading import offload

    offload.offload(target, device, checkpoint, compress)
    return target


def restore(target: _Target) -> _Target:
    """Undoes `offload`: the target has plain CPU weights again. Returns it."""
    from aimdo_core.loading import offload

    offload.restore(target)
    return target


def configure(
    *,
    vram_limit: int | str | _Unchanged | None = ...,
    headroom: int | str | _Unchanged | None = ...,
    pinned_limit: int | str | _Unchanged | None = ...,
    ram_limit: int | str | _Unchanged | None = ...,
    spill: bool | _Unchanged | None = ...,
) -> None:
    """Changes settings for every device, at once. Give bytes, "12GiB", or None for the default.

    Args:
        vram_limit: the most that aimdo holds on a device, transfer buffers included. It may be
            a share of the device, such as "80%".
        headroom: the device memory that it leaves free.
        pinned_limit: the most host memory that it page-locks for a device, staging included.
        ram_limit: the most RAM of its own that it holds, in the whole process. With or without
            this, it leaves the system a margin.
        spill: whether activations and caches go to RAM when VRAM is short. With False, only
            weights give way, and torch then runs out of memory as it would by itself.
    """
    given = {
        "vram_limit": vram_limit,
        "headroom": headroom,
        "pinned_limit": pinned_limit,
        "ram_limit": ram_limit,
        "spill": spill,
    }
    _registry.configure(
        {
            name: None if value is None else _settings.parse(name, value, name)
            for name, value in given.items()
            if value is not ...
        }
    )


def stats(target: object = None) -> Stats:
    """A frozen snapshot of the figures for one offloaded target, or for the whole process."""
    return _stats.collect(target)


def report(path: str | PathLike[str]) -> None:
    """Writes one self-contained HTML page: which layers stream, memory, evictions and stalls."""
    from aimdo_core.diagnostics.report import write

    write(path)


class VBAR(_vbar.VBAR):
    __doc__ = _vbar.VBAR.__doc__

    def __init__(self, size: int | str, device: torch.device | str | int | None = None) -> None:
        super().__init__(size, _registry.open_device(backend(), device))
