"""One device that aimdo is using, and the settings that all of them share."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from typing import TYPE_CHECKING

from . import janitor, native, settings, sizing
from .errors import warn_once
from .pageouts import Pageouts
from .plugin import Plugin
from .settings import Budget

if TYPE_CHECKING:
    import torch

    from .model import Model
    from .vbar import VBAR

# Guards the devices, their models and placements. Using a placed weight never takes it.
lock = threading.RLock()
_devices: dict[int, Device] = {}
_chosen: dict[str, int] = {}


class Device:
    def __init__(self, plugin: Plugin, ordinal: int, torch_device: torch.device) -> None:
        self.library = library = plugin._library
        self.runtime = plugin._runtime
        self.ordinal = ordinal
        self.torch_device = torch_device
        settle_ns = settings.settle_ns()
        self.runtime.prepare(ordinal, library)
        self.handle = library.create(library.aimdo_device_open, ordinal)
        if settle_ns is not None:
            library.aimdo_device_set_settle(self.handle, settle_ns)
        self.current_stream = self.runtime.stream_getter(ordinal)
        self.models: weakref.WeakSet[Model] = weakref.WeakSet()
        self.vbars: weakref.WeakSet[VBAR] = weakref.WeakSet()
        self.bypassed_bytes = 0  # uploaded by torch, past the transfer engine
        self.extra_headroom = 0  # on top of the setting
        self.stages_files = False  # for copies that belong to no model
        self.pageouts = Pageouts(library, self.handle)
        info = self.info()
        self.total_bytes: int = info.total_bytes
        self.ram_bytes: int = info.ram_bytes
        self.granularity: int = info.granularity_bytes
        self.apply(self.budget_for(_chosen))
        self._install_hooks()
        self.report_fallbacks()
        janitor.watch(self._poll, self._shut_down)

    def info(self) -> native.DeviceInfo:
        info = native.DeviceInfo()
        self.library.aimdo_device_describe(self.handle, ctypes.byref(info))
        return info

    def traits(self) -> native.DeviceTraits:
        traits = native.DeviceTraits()
        self.library.aimdo_device_identify(self.handle, ctypes.byref(traits))
        return traits

    def transfers(self, weight_set: int | None = None) -> native.TransferInfo:
        info = native.TransferInfo()
        self.library.aimdo_transfer_describe(self.handle, weight_set, ctypes.byref(info))
        return info

    def free_bytes(self) -> int:
        """As the driver reports it."""
        size: int = self.library.aimdo_device_free_bytes(self.handle)
        self.library.check(size)
        return size

    def spare_bytes(self) -> int:
        return int(self.library.aimdo_device_spare_bytes(self.handle))

    def page_bytes(self, vbar_bytes: int) -> int:
        return sizing.page_bytes(vbar_bytes, self.budget, self.granularity)

    def budget_for(self, chosen: dict[str, int]) -> Budget:
        return settings.resolve(chosen, self.total_bytes, self.ram_bytes, self.traits().spills)

    def apply(self, budget: Budget) -> None:
        self.budget = budget
        self.replan()
        for model in self.models:
            model.adapt_to_budget()
        library, headroom = self.library, budget.headroom + self.extra_headroom
        library.check(library.aimdo_device_set_budget(self.handle, budget.vram_limit, headroom))

    def replan(self) -> None:
        """Sizes the ring and staging for the models that there are now."""
        with lock:
            sizes = [list(model.sizes_to_hold().values()) for model in self.models]
            self.plan = sizing.transfer_plan(sizes, self.budget, self.granularity)
            if self.stages_files:
                self.plan.staging_bytes = sizing.MAX_STAGING_BYTES
            library = self.library
            library.check(library.aimdo_transfer_set_plan(self.handle, ctypes.byref(self.plan)))

    def wait(self) -> None:
        """For all the work that is queued on it."""
        self.library.check(self.library.aimdo_device_wait(self.handle))

    def rest_ring(self) -> None:
        self.library.check(self.library.aimdo_transfer_rest(self.handle))

    def model_left(self) -> None:
        self.replan()
        self.rest_ring()

    def report_fallbacks(self) -> None:
        notices = self.library.aimdo_device_take_notices(self.handle)
        if notices:
            for bit, message in native.NOTICES.items():
                if notices & bit:
                    warn_once(message)

    def _poll(self) -> None:
        if self.info().held_bytes:
            self.library.aimdo_device_poll(self.handle)

    def _shut_down(self) -> None:
        self.pageouts.stop()
        self.library.aimdo_transfer_drain(self.handle)
        self.library.aimdo_shut_down()

    def hooks_fire(self) -> bool:
        calls = self.info().hook_calls
        with contextlib.suppress(RuntimeError):  # such as a card that is already full
            self.runtime.provoke_allocation(self.ordinal, self.transfers().copy_stream)
        return bool(self.info().hook_calls > calls)

    def _install_hooks(self) -> None:
        self.library.aimdo_hooks_install()
        fired = self.hooks_fire()
        # torch fills its table of driver functions on first use, and only then can we find it.
        self.library.aimdo_hooks_install()
        if fired or self.hooks_fire():
            self.library.aimdo_hooks_trust(self.handle)
        else:
            warn_once(
                "cannot see torch's allocations, so weights give way only when free memory is "
                "polled. If torch runs out of memory, raise aimdo.configure(headroom=...)."
            )


def open_device(plugin: Plugin, requested: object) -> Device:
    ordinal, torch_device = plugin._runtime.resolve(requested)
    janitor.catch_up()
    with lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(plugin, ordinal, torch_device)
        return _devices[ordinal]


def open_devices() -> list[Device]:
    with lock:
        return list(_devices.values())


def configure(changes: dict[str, int | None]) -> None:
    """Applies all of the changes to every device, or none. `None` goes back to the default."""
    global _chosen
    janitor.catch_up()
    with lock:
        chosen = {name: size for name, size in (_chosen | changes).items() if size is not None}
        budgets = {device: device.budget_for(chosen) for device in _devices.values()}
        for device, budget in budgets.items():
            for model in device.models:
                sizes = {weight.name: size for weight, size in model.sizes_to_hold().items()}
                sizing.check_room(sizes, budget, device.granularity)
        _chosen = chosen
        for device, budget in budgets.items():
            device.apply(budget)
