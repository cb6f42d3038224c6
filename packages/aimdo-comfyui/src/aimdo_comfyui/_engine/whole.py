"""Models of ComfyUI's other patcher, which moves parameters to the device, or some of them.

The compile node, hooks and the GGUF add-on use it. It is told to load the whole model, and each
parameter that it would move gives way to a device proxy. So the model runs as a resident one does.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_comfyui import _comfy
from aimdo_comfyui._comfy import Patcher
from aimdo_comfyui._comfy_patches import failing_if_exhausted
from aimdo_core.base import patching
from aimdo_core.device.device import Device
from aimdo_core.modules import overrides
from aimdo_core.modules.device_proxies import DeviceProxy, can_have_proxy
from aimdo_core.modules.fast_paths import register
from aimdo_core.modules.quantised_layers import only_reading
from aimdo_core.torch_compat.internals import own_parameters

from .managed_model import Declined, ManagedModel, check_class, managed_models
from .patched_weights import patched_as

register(_comfy.LINEAR_FORWARD, only_reading(_comfy.is_gguf_layer))


class WholeModel(ManagedModel):
    def __init__(self, module: nn.Module, device: Device) -> None:
        super().__init__(module, device)
        self._replaced: list[tuple[weakref.ref[nn.Module], str, torch.Tensor, DeviceProxy]] = []

    def replace(
        self, part: nn.Module, key: str, patcher: Patcher, patch: Callable[[], object] | None
    ) -> None:
        """`patch` puts a patched parameter on the device, in the original's place. That shows its
        shape and its scales, and the rest is derived again when it is needed."""
        name, table = key.rpartition(".")[2], own_parameters(part)
        original, is_embedding = table[name], isinstance(part, nn.Embedding)
        assert original is not None
        if patch:
            failing_if_exhausted(patch)
        current = table[name]
        assert current is not None
        if patch:
            proxy = patched_as(current, self.proxies, key, original, *patcher.patch_for(part, key))
        else:
            make = self.proxies.sharing if original.is_cpu else self.proxies.keeping
            proxy = make(key, original, is_embedding=is_embedding)
        self._replaced.append((weakref.ref(part), name, original, proxy))
        table[name] = proxy.as_parameter(current)
        if proxy.weights:
            overrides.install(part)

    def _give_back(self) -> None:
        while self._replaced:
            reference, name, original, _ = self._replaced.pop()
            if (part := reference()) is not None:
                overrides.remove(part)
                own_parameters(part)[name] = original


def would_gain(patcher: Patcher, room: float) -> bool:
    """One that fits is fastest as it is. But the GGUF add-on would copy it to RAM to unload it."""
    if not patcher.moves_weights or room >= _comfy.ALL_THE_ROOM:
        return False
    return patcher.is_gguf or patcher.model in managed_models or not patcher.fits_in(room)


def _check(patcher: Patcher) -> None:
    check_class(patcher)
    if patcher.patches_in_place:
        raise Declined("its patches are written into its own weights")
    if patcher.patched_keys and patcher.has_foreign_patching:
        raise Declined("an add-on patches its weights in a way of its own")
    is_ours = patcher.model in managed_models
    for key, tensor in patcher.model.named_parameters(remove_duplicate=False):
        if not (is_ours or can_have_proxy(tensor)):
            raise Declined(f"{key} is a {type(tensor).__name__}, which aimdo does not know")


def load(patcher: Patcher, device: Device, stock_load: Callable[[], Any]) -> Any:
    """For a model that ComfyUI is about to load afresh."""
    _check(patcher)

    def move(stock: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_weight"):
            return stock(key, *args, **kwargs)
        # Not before now, since the load begins by undoing the last one.
        managed = managed_models.get(patcher.model) or WholeModel(patcher.model, device)
        assert isinstance(managed, WholeModel)
        prefix, _, name = key.rpartition(".")
        part = patcher.model.get_submodule(prefix)
        if key in patcher.patched_keys and not _comfy.is_gguf_quantised(getattr(part, name)):
            return managed.replace(part, key, patcher, lambda: stock(key, *args, **kwargs))
        managed.replace(part, key, patcher, None)
        return stock(key, *args, **kwargs)

    patches = [patcher.moving_weights_by(move)]
    try:
        patching.install(patches)
        return stock_load()
    finally:
        patching.remove(patches)
