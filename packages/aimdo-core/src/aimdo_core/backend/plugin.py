"""What a plugin's entry point provides."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from aimdo_core.base.errors import BackendError

from .native import Library
from .runtime import Runtime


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


# A Plugin reaches users, through aimdo.backend(), so its parts are private and these two read them.


def library_of(plugin: Plugin) -> Library:
    return plugin._library


def runtime_of(plugin: Plugin) -> Runtime:
    """Says what to install if torch is missing."""
    return plugin._runtime
