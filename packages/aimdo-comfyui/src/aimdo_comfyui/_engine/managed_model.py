"""What the two kinds of model on the engine have in common."""

from __future__ import annotations

import weakref
from abc import abstractmethod

from torch import nn

from aimdo_comfyui import _session
from aimdo_comfyui._comfy import Patcher
from aimdo_core.base import patching
from aimdo_core.compiler import cuda_graphs, inductor
from aimdo_core.device.device import Device
from aimdo_core.integrations import triton, writers
from aimdo_core.modules.device_proxies import DeviceProxies

managed_models: weakref.WeakKeyDictionary[nn.Module, ManagedModel] = weakref.WeakKeyDictionary()


class Declined(Exception):
    """With the reason why a model is left to ComfyUI."""


class ManagedModel:
    """It holds neither its model nor any part of it, so ComfyUI frees those as it always does."""

    def __init__(self, module: nn.Module, device: Device) -> None:
        self.device, self.proxies = device, DeviceProxies(device, module)
        self._module = weakref.ref(module)
        managed_models[module] = self
        _session.managed_models.add(self)
        patching.install((*cuda_graphs.PATCHES, *inductor.PATCHES, *triton.PATCHES))
        writers.watch()

    def held_bytes(self) -> int:
        return self.proxies.model.held_bytes()

    def free(self, size: int) -> int:
        """Returns the bytes of VRAM that it gave up."""
        return self.proxies.shed(size)

    def end_uses(self) -> None:
        """None of this thread's layers is running."""

    def rest(self) -> None:
        """A node has ended."""
        self.end_uses()
        if not self.proxies.model.activity.is_resting:
            self.proxies.model.rest()

    def leave(self) -> None:
        """Gives the model back to ComfyUI, and all its memory to the system."""
        self._give_back()
        self.proxies.model.placer.unplace()
        _session.managed_models.discard(self)
        if (module := self._module()) is not None:
            del managed_models[module]

    @abstractmethod
    def _give_back(self) -> None: ...


def check_class(patcher: Patcher) -> None:
    if patcher.foreign_class:
        raise Declined(f"it has an add-on's patcher, {patcher.foreign_class}")
