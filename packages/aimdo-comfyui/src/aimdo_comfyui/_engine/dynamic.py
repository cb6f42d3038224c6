"""Models of ComfyUI's dynamic patcher, whose layers are served in place of their VBAR."""

from __future__ import annotations

import weakref

from aimdo_comfyui._comfy import PARAMETERS, Layer, Patcher
from aimdo_core.device.device import Device
from aimdo_core.modules.twins import can_have_twin
from aimdo_core.tensor.identity import own_class

from . import lodger
from .lodger import Lodger
from .tenancy import Declined, Tenant, make_room_in_ram, tenants


class DynamicTenant(Tenant):
    def __init__(self, patcher: Patcher, device: Device) -> None:
        super().__init__(patcher.model, device)
        self._lodgers: list[Lodger] = []
        self._vbar = weakref.ref(patcher.vbar)
        patcher.vbar.free_memory(patcher.vbar.loaded_size())
        patcher.vbar._tenant = self

    def take_in(self, layers: dict[str, Layer]) -> None:
        self.end_uses()
        former, self._lodgers = set(self._lodgers), []
        for name, layer in layers.items():
            assert layer.allocation
            holder = layer.allocation[0]
            if holder not in former and isinstance(holder, Lodger):  # it is another model's too
                holder.give_back()
            self._lodgers.append(holder if holder in former else Lodger(name, layer, self.twins))
        for each in former.difference(self._lodgers):
            each.give_back()
        for each in self._lodgers:
            each.drop_outdated()
        self.twins.model.wake()
        make_room_in_ram(sum(each.bytes_to_keep() for each in self._lodgers))
        for each in self._lodgers:
            each.share_the_rest()
        self.twins.get_ready()

    def free(self, size: int) -> int:
        """ComfyUI unloads a model by asking for more than any card has."""
        if size <= self.device.total_bytes:
            return super().free(size)
        held_bytes = self.held_bytes()
        self.leave()
        return held_bytes

    def end_uses(self) -> None:
        lodger.end_uses()

    def free_ram(self) -> int:
        return sum(each.free_ram() for each in self._lodgers)

    def _give_back(self) -> None:
        while self._lodgers:
            self._lodgers.pop().give_back()
        if vbar := self._vbar():
            vbar._tenant = None


def _check(patcher: Patcher, layers: dict[str, Layer]) -> None:
    if patcher.foreign_class:
        raise Declined(f"it has an add-on's patcher, {patcher.foreign_class}")
    if (name := patcher.special_layer()) is not None:
        raise Declined(f"ComfyUI has a faster way of its own to run {name}")
    for name, layer in layers.items():
        for tensor in (layer.host_tensor(each) for each in PARAMETERS):
            if tensor is not None and (own_class(tensor) or not can_have_twin(tensor)):
                raise Declined(f"{name} has a {type(tensor).__name__}, which aimdo does not know")


def admit(patcher: Patcher, device: Device) -> None:
    """After each of ComfyUI's loads, which come before each use of a model."""
    layers, tenant = patcher.layers(), tenants.get(patcher.model)
    staying = tenant if isinstance(tenant, DynamicTenant) and tenant.device is device else None
    if tenant and not staying:
        tenant.leave()
    try:
        _check(patcher, layers)
        (staying or DynamicTenant(patcher, device)).take_in(layers)
    except BaseException:
        if tenant := tenants.get(patcher.model):
            tenant.leave()
        raise
