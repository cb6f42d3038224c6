"""Everything that is in force while a loader runs, and no longer."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from aimdo_core.base.interrupts import then_always
from aimdo_core.device.device import Device
from aimdo_core.engine.model import Model
from aimdo_core.integrations import diffusers, gguf, torch_load, transformers, writers
from aimdo_core.integrations.temporary import Attribute, Change
from aimdo_core.modules.converter import LoadContext
from aimdo_core.sources.origins import Origins
from aimdo_core.torch_compat import internals

from .copies import CopyWatcher
from .pending import LayerScanner

# The patches are the whole process's, and must come off in the order that they went on.
_one_at_a_time = threading.RLock()
_thread = threading.local()


def is_loading() -> bool:
    """On this thread."""
    return bool(getattr(_thread, "loading", False))


def new_context(device: Device) -> LoadContext:
    origins = Origins(device.library)
    return LoadContext(origins, Model(device), lambda action: CopyWatcher(origins).watch(action))


class _Hook:
    """In one of torch's tables of hooks for every module."""

    def __init__(self, table: dict[Any, Any], hook: Callable[..., None]) -> None:
        self._table, self._hook = table, hook

    def make(self) -> None:
        self._table[id(self)] = self._hook

    def undo(self) -> None:
        self._table.pop(id(self), None)


def watching(context: LoadContext, scanner: LayerScanner, loader: Callable[[], Any]) -> Any:
    def watch(layer: nn.Module, *_: object) -> None:
        if is_loading():
            scanner.watch(layer)

    def run() -> Any:
        for change in changes:
            change.make()
        return CopyWatcher(context.origins, scanner.after_copy_of).watch(loader)

    def undo() -> None:
        for change in reversed(changes):
            change.undo()

    writers.stand_guard()
    with _one_at_a_time:
        changes: list[Change] = [
            Attribute(_thread, "loading", True),
            *torch_load.loader_patches(context.origins, is_loading),
            *gguf.loader_patches(context.origins, is_loading),
            *transformers.loader_patches(),
            *diffusers.loader_patches(),
            *(_Hook(table, watch) for table in internals.REGISTRATION_HOOKS),
        ]
        return then_always(run, undo)
