"""Everything that is in force while a loader runs, and no longer."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from aimdo_core.base import patching
from aimdo_core.base.interrupts import then_always
from aimdo_core.device.device import Device
from aimdo_core.engine.model import Model
from aimdo_core.integrations import (
    compressed_tensors,
    diffusers,
    gguf,
    safetensors,
    torch_load,
    transformers,
    transformers_gguf,
    writers,
)
from aimdo_core.modules import unread_results
from aimdo_core.modules.converter import LoadContext
from aimdo_core.sources.origins import Origins
from aimdo_core.torch_compat import internals

from . import first_pages
from .copies import CopyWatcher
from .pending import LayerScanner

# The patches are the whole process's, and must come off in the order that they went on.
_one_at_a_time = threading.RLock()
_thread = threading.local()


def is_loading() -> bool:
    """On this thread."""
    return bool(getattr(_thread, "loading", False))


def new_context(device: Device) -> LoadContext:
    origins, pending = Origins(device.library), Model(device)

    def watch(action: Callable[[], None]) -> None:
        CopyWatcher(origins).watch(action)

    return LoadContext(origins, pending, watch, unread_results.UnreadResults(origins, pending))


def watching(context: LoadContext, scanner: LayerScanner, loader: Callable[[], Any]) -> Any:
    def watch(layer: nn.Module, *_: object) -> None:
        if is_loading():
            scanner.watch(layer)

    def run() -> Any:
        _thread.loading = True
        patching.install(patches)
        for hooks in internals.REGISTRATION_HOOKS:
            hooks[id(watch)] = watch
        copies = CopyWatcher(context.origins, scanner.count, context.unread)
        return transformers.on_one_thread(lambda: copies.watch(loader))

    def undo() -> None:
        for hooks in internals.REGISTRATION_HOOKS:
            hooks.pop(id(watch), None)
        patching.remove(patches)
        _thread.loading = was_loading

    writers.watch()
    patches = torch_load.loader_patches(context.origins, is_loading)
    patches += gguf.loader_patches(context.origins, is_loading)
    patches += safetensors.loader_patches(context.origins, is_loading, scanner.count)
    patches += transformers_gguf.loader_patches(context, is_loading)
    patches += compressed_tensors.loader_patches(context.unread, is_loading)
    patches += first_pages.loader_patches(is_loading)
    if not (was_loading := is_loading()):
        patches += transformers.LOADER_PATCHES + diffusers.LOADER_PATCHES
        patches += unread_results.LOADER_PATCHES
        patches += transformers.unmapped_patches(is_loading)
    with _one_at_a_time:
        return then_always(run, undo)
