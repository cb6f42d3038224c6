"""Everything that is in force while a loader runs, and no longer."""

import os
import threading
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules import module as modules

from aimdo_core.device.device import Device
from aimdo_core.engine.model import Model
from aimdo_core.libraries import diffusers, gguf, transformers
from aimdo_core.modules.intake import Arrivals
from aimdo_core.sources.origins import Origins

from .copies import CopyWatcher
from .waiting import Sweeper

# The patches are the whole process's, and must come off in the order that they went on.
_one_at_a_time = threading.RLock()
_thread = threading.local()


def is_loading() -> bool:
    """On this thread."""
    return bool(getattr(_thread, "loading", False))


def new_arrivals(device: Device) -> Arrivals:
    origins = Origins(device.library)
    return Arrivals(origins, Model(device), partial(CopyWatcher, origins))


def _load_mapped(load: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """torch maps only its present format, and only by name."""
    if is_loading() and isinstance(f, (str, os.PathLike)) and zipfile.is_zipfile(f):
        kwargs = {"mmap": True} | kwargs
    return load(f, *args, **kwargs)


@contextmanager
def watching(arrivals: Arrivals) -> Iterator[None]:
    sweeper = Sweeper(arrivals)

    def watch(layer: nn.Module, *_: object) -> None:
        if is_loading():
            sweeper.watch(layer)

    with _one_at_a_time, ExitStack() as stack:
        patches: tuple[AbstractContextManager[object], ...] = (
            mock.patch.object(_thread, "loading", True, create=True),
            mock.patch.object(torch, "load", partial(_load_mapped, torch.load)),
            *gguf.loader_patches(arrivals.origins, is_loading),
            *transformers.loader_patches(),
            *diffusers.loader_patches(),
        )
        for patch in patches:
            stack.enter_context(patch)
        stack.enter_context(modules.register_module_parameter_registration_hook(watch))
        stack.enter_context(modules.register_module_buffer_registration_hook(watch))
        with CopyWatcher(arrivals.origins, sweeper.after_copy_of):
            yield
