"""One device that aimdo is using, and the settings that all of them share."""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from aimdo_core.backend import native
from aimdo_core.backend.plugin import Plugin
from aimdo_core.base import background
from aimdo_core.base.errors import UsageError, warn_once
from aimdo_core.base.sizes import format_size

from . import neighbours, settings, sizing
from .history import History
from .pageouts import Pageouts
from .settings import Budget
from .workspaces import Rooms

if TYPE_CHECKING:
    import torch

    from aimdo_core.engine.model import Model
    from aimdo_core.memory.vbar import VBAR

# Guards the devices, their models and placements. Using a placed weight never takes it.
lock = background.chores_lock
_devices: dict[int, Device] = {}
_chosen: dict[str, int] = {}
_forked = False


class Device:
    def __init__(self, plugin: Plugin, ordinal: int, torch_device: torch.device) -> None:
        self.library = library = plugin._library
        self.runtime = plugin._runtime
        self.ordinal = ordinal
        self.torch_device = torch_device
        settle_ns = settings.settle_ns()
        if not settings.virtual_memory_wanted():
            library.aimdo_forgo_virtual_memory()
        if identity := self.runtime.identity(ordinal):
            neighbours.join(library, ordinal, identity)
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
        self.rooms = Rooms(torch_device)
        self.history = History(self)
        self.show_progress: Callable[[], None] | None = None  # of a first pass
        self.passes_unranked, self.ranked_at = 0, 0.0  # see rivals.py
        self.virtual_memory = bool(self.traits().virtual_memory)
        self._demand = sizing.Demand()
        self._blind_headroom = 0  # while hooks do not fire
        self._muted_notices = 0
        info = self.info()
        self.total_bytes: int = info.total_bytes
        self.ram_bytes: int = info.ram_bytes
        self.granularity: int = info.granularity_bytes
        self.apply(self.budget_for(_chosen))
        self._install_hooks()
        self.report_fallbacks()
        self.history.note()
        background.watch(self._poll, self._shut_down)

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
        if not self.virtual_memory:  # weights then do not straddle pages, so large ones waste much
            return self.granularity
        return sizing.page_bytes(vbar_bytes, self.budget, self.granularity)

    def budget_for(self, chosen: dict[str, int]) -> Budget:
        ram_share = self.ram_bytes // len({*_devices, self.ordinal})
        spills = self.traits().spills
        return settings.resolve(chosen, self.total_bytes, ram_share, spills, self._blind_headroom)

    def apply(self, budget: Budget) -> None:
        self.budget = budget
        self.replan()
        for model in self.models:
            model.adapt_to_budget()
        library, headroom = self.library, budget.headroom + self.extra_headroom
        library.check(library.aimdo_device_set_budget(self.handle, budget.vram_limit, headroom))

    def replan(self, grown: Model | None = None) -> None:
        """Sizes the ring and staging for the models that there are now. Naming the one that has
        changed saves asking the others, but shrinks nothing."""
        with lock:
            demands = [self._demand, grown.demand()] if grown else [m.demand() for m in self.models]
            self._demand = sizing.greatest(demands)
            self.plan = sizing.transfer_plan(self._demand, self.budget, self.granularity)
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
        if notices & native.NO_STAGING:
            self._muted_notices = native.REFUSED_LOCKS
        for bit, message in native.NOTICES.items() if notices else ():
            if notices & bit & ~self._muted_notices:
                warn_once(message)

    def note_out_of_memory(self) -> None:
        """Without hooks, that shows that the headroom is too small."""
        if self._blind_headroom:
            with lock:
                self._blind_headroom = min(2 * self._blind_headroom, self.total_bytes)
                self.apply(self.budget_for(_chosen))

    def _poll(self) -> bool:
        if not self.library.aimdo_capture_active():
            self.rooms.drop_if_unused()
        before = self.info()
        if not before.held_bytes:
            return False
        self.library.aimdo_device_poll(self.handle)
        gave_way: bool = self.info().evicted_bytes > before.evicted_bytes
        self.history.note_in_background()
        if show_progress := self.show_progress:
            show_progress()
        return gave_way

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
            return
        # Not the driver's figure, which on Windows leaves out other programs.
        self._blind_headroom = max(1, self.info().free_bytes // settings.FREE_PER_BLIND_HEADROOM)
        self.apply(self.budget_for(_chosen))
        warn_once(
            "cannot see torch's allocations, so weights give way only when free memory is polled, "
            f"and {format_size(self.budget.headroom)} is left free. If torch runs out of memory, "
            "try again, or raise aimdo.configure(headroom=...)."
        )


def check_not_forked() -> None:
    if _forked:
        raise UsageError(
            "a forked process cannot use its parent's GPU: keep offloaded models in the parent, "
            'or start workers with multiprocessing\'s "spawn" method'
        )


def _after_fork() -> None:
    """The threads that serve uploads, and may have held locks, are gone."""
    global _forked
    _forked = bool(_devices)
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    for device in _devices.values():
        for model in device.models:
            model.disown_placement()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def open_device(plugin: Plugin, requested: object) -> Device:
    check_not_forked()
    ordinal, torch_device = plugin._runtime.resolve(requested)
    background.catch_up()
    with lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(plugin, ordinal, torch_device)
            for other in _devices.values() if len(_devices) > 1 else ():
                other.apply(other.budget_for(_chosen))  # they share the RAM
        return _devices[ordinal]


def open_devices() -> list[Device]:
    check_not_forked()
    with lock:
        return list(_devices.values())


def configure(changes: dict[str, int | None]) -> None:
    """Applies all of the changes to every device, or none. `None` goes back to the default."""
    global _chosen
    background.catch_up()
    with lock:
        chosen = {name: size for name, size in (_chosen | changes).items() if size is not None}
        budgets = {device: device.budget_for(chosen) for device in open_devices()}
        for device, budget in budgets.items():
            for model in device.models:
                sizes = {weight.name: size for weight, size in model.sizes_to_hold().items()}
                sizing.check_room(sizes, budget, device.granularity)
        _chosen = chosen
        for device, budget in budgets.items():
            device.apply(budget)
