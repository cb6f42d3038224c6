"""Models of ComfyUI's dynamic patcher, whose layers are served in place of their VBAR."""

import weakref

from aimdo_comfyui._comfy import MOST_TO_FREE, PARAMETERS, Layer, Patcher
from aimdo_core.device.device import Device
from aimdo_core.modules.device_proxies import can_have_proxy
from aimdo_core.tensor.identity import own_class

from . import layer_proxy
from .layer_proxy import LayerProxy
from .managed_model import Declined, ManagedModel, check_class, managed_models


class DynamicModel(ManagedModel):
    def __init__(self, patcher: Patcher, device: Device) -> None:
        super().__init__(patcher.model, device)
        self._layers: set[LayerProxy] = set()
        self._vbar = weakref.ref(patcher.vbar)

    def take_in(self, layers: dict[str, Layer]) -> None:
        self.end_uses()
        self.proxies.model.wake()
        staying, arriving = [], []
        for name, layer in layers.items():
            assert layer.allocation
            holder = layer.allocation[0]
            if holder in self._layers:
                staying.append(holder)
                continue
            if isinstance(holder, LayerProxy):  # it is a part of another model too
                holder.give_back()
            arriving.append(LayerProxy(name, layer, self.proxies))

        if (vbar := self._vbar()) and not vbar._managed:
            vbar.free_memory(vbar.loaded_size())
            vbar._managed = self
        for each in self._layers.difference(staying):
            each.give_back()
        self._layers = {*staying, *arriving}
        for each in staying + arriving:
            each.attach()
        self.proxies.get_ready()

    def free(self, size: int) -> int:
        if size <= MOST_TO_FREE:
            return super().free(size)
        held_bytes = self.held_bytes()
        self.leave()
        return held_bytes

    def end_uses(self) -> None:
        layer_proxy.end_uses()

    def _give_back(self) -> None:
        while self._layers:
            self._layers.pop().give_back()
        if vbar := self._vbar():
            vbar._managed = None


def _check(patcher: Patcher, layers: dict[str, Layer]) -> None:
    patcher.forget_diffusion_blocks()
    check_class(patcher)
    if patcher.is_writable:
        raise Declined("its weights are written on the device")
    if (name := patcher.special_layer()) is not None:
        raise Declined(f"ComfyUI has a faster way of its own to run {name}")
    for name, layer in layers.items():
        if any(layer.is_patched(each) and layer.patches(each) is None for each in PARAMETERS):
            raise Declined(f"an add-on patches {name} in a way of its own")
        for tensor in (layer.host_tensor(each) for each in PARAMETERS):
            if tensor is not None and (own_class(tensor) or not can_have_proxy(tensor)):
                raise Declined(f"{name} has a {type(tensor).__name__}, which aimdo does not know")


def admit(patcher: Patcher, device: Device) -> None:
    """After each of ComfyUI's loads, which come before each use of a model."""
    layers, managed = patcher.layers(), managed_models.get(patcher.model)
    staying = managed if isinstance(managed, DynamicModel) and managed.device is device else None
    if managed and not staying:
        managed.leave()
    try:
        _check(patcher, layers)
        (staying or DynamicModel(patcher, device)).take_in(layers)
    except BaseException:
        if managed := managed_models.get(patcher.model):
            managed.leave()
        raise
