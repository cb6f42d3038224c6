"""One device that aimdo is using."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from aimdo_core.backend import native
from aimdo_core.backend.exhaustion import taking_device_memory
from aimdo_core.backend.plugin import Plugin, library_of, runtime_of
from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError, warn_once
from aimdo_core.base.sizes import format_size

from . import neighbours, ram_budget, settings, sizing
from .client import Client
from .history import History
from .pageouts import Pageouts
from .settings import Limits
from .spill import Figures, Spilling
from .workspaces import Workspaces

if TYPE_CHECKING:
    import torch

# Guards the devices, their clients and placements. Using a placed weight never takes it.
lock = background.tasks_lock


class Settings(NamedTuple):
    """What the process sets for all of its devices."""

    chosen: dict[str, settings.Value]  # by `configure`
    device_count: int  # they share the RAM


class Recording(Protocol):
    """The graph that is being captured. It is told of all that it reads."""

    is_renewable: bool  # it is the compiler's, which captures it again once it has been closed

    def note_weight(self, weight: Any) -> None: ...
    def note_experts(self, cache: Any, locked: Any, stream: int) -> None: ...
    def close(self) -> None: ...


class Device:
    def __init__(
        self, plugin: Plugin, ordinal: int, torch_device: torch.device, chosen_settings: Settings
    ) -> None:
        self.library = library = library_of(plugin)
        self.runtime = runtime_of(plugin)
        self.ordinal = ordinal
        self.torch_device = torch_device
        settle_ns = settings.settle_ns()
        if not settings.virtual_memory_wanted():
            library.aimdo_forgo_virtual_memory()
        if identity := self.runtime.identity(ordinal):
            neighbours.join(library, ordinal, identity)
        self.runtime.prepare(ordinal, library)
        with taking_device_memory():
            self.handle = library.create("device_open", ordinal)
        if settle_ns is not None:
            self.set_settle(settle_ns)
        self.current_stream = self.runtime.stream_getter(ordinal)
        self.clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self.bypassed_bytes = 0  # uploaded by torch, past the transfer engine
        self.pageouts = Pageouts(library, self.handle)
        self.workspaces = Workspaces(torch_device)
        self.history = History(self)
        self.show_progress: Callable[[], None] | None = None  # of a first pass
        self.recording: Recording | None = None
        self.spilling: Spilling | None = None  # from its first model on
        self.virtual_memory = bool(self.traits().virtual_memory)
        self._demand = sizing.Demand()
        self._extra_headroom = 0  # on top of the setting
        self._blind_headroom = 0  # while hooks do not fire
        info = self.info()
        self.total_bytes: int = info.total_bytes
        self.ram_bytes: int = info.ram_bytes
        self.granularity: int = info.granularity_bytes
        self.follow(chosen_settings)
        self._install_hooks()
        self.report_fallbacks()
        self.history.note()
        background.watch(self._poll_in_background, self._shut_down)
        library.in_use = True

    # ---- Figures ----

    def info(self) -> native.DeviceInfo:
        return self.library.describe(native.DeviceInfo, "device_describe", self.handle)

    def traits(self) -> native.DeviceTraits:
        return self.library.describe(native.DeviceTraits, "device_identify", self.handle)

    def transfers(self, weight_set: int | None = None) -> native.TransferInfo:
        return self.library.describe(
            native.TransferInfo, "transfer_describe", self.handle, weight_set
        )

    def free_bytes(self) -> int:
        """As the driver reports it."""
        return self.library.call("device_free_bytes", self.handle)

    def spilled(self) -> Figures:
        return self.spilling.figures() if self.spilling else Figures()

    def spare_bytes(self) -> int:
        return int(self.library.aimdo_device_spare_bytes(self.handle))

    def lockable_bytes(self) -> int:
        """What is left under `pinned_limit` and the driver's, which may be less than nothing."""
        locked_bytes: int = self.transfers().pinned_host_bytes + self.plan.staging_bytes
        return min(self.limits.pinned_limit, self._driver_lock_limit()) - locked_bytes

    def _driver_lock_limit(self) -> int:
        return int(self.library.aimdo_driver_lock_limit_bytes(self.handle))

    def locking_advice(self) -> str:
        """For when more should be page-locked."""
        if self._driver_lock_limit() < self.limits.pinned_limit:
            return native.DRIVER_LOCKS_NO_MORE
        if self.limits.ram_limit < self.limits.pinned_limit:
            return "raise ram_limit in aimdo.configure, if there is RAM to spare"
        return "raise pinned_limit in aimdo.configure, if there is RAM to spare"

    def torch_bytes(self) -> int | None:
        """None while asking is unsafe: a pageout may need the GIL inside an allocation."""
        if self.pageouts.possible or self.is_capturing():
            return None
        return self.runtime.reserved_bytes(self.ordinal)

    def is_capturing(self) -> bool:
        """Whether any graph capture of the process has begun, and not ended."""
        return bool(self.library.aimdo_capture_active())

    def captures_this_stream(self) -> bool:
        return bool(self.library.aimdo_stream_is_capturing(self.handle, self.current_stream()))

    # ---- Limits ----

    def limits_under(self, chosen_settings: Settings) -> Limits:
        ram_share, is_paged = self.ram_bytes // chosen_settings.device_count, self.traits().is_paged
        return settings.resolve(
            chosen_settings.chosen, self.total_bytes, ram_share, is_paged, self._blind_headroom
        )

    def follow(self, chosen_settings: Settings) -> None:
        self.limits, self._settings = self.limits_under(chosen_settings), chosen_settings
        self._apply_limits()

    def hold_back(self, extra_headroom: int, process_limit: int) -> None:
        """Beyond the settings. The second counts torch's live allocations too."""
        with lock:
            self._extra_headroom = extra_headroom
            self._apply_limits()
            self.library.call("device_set_process_limit", self.handle, process_limit)

    def _apply_limits(self) -> None:
        self.library.aimdo_ram_set_limit(self.limits.ram_limit)
        self.replan()
        for client in self.clients:
            client.adapt_to_limits()
        # With a limit of nothing, it would not count what it refuses.
        spillable_bytes = max(self.limits.spill_limit, 1) if self.limits.spill else 0
        self.library.aimdo_spill_set_limit(self.handle, spillable_bytes)
        headroom = self.limits.headroom + self._extra_headroom
        self.library.call("device_set_budget", self.handle, self.limits.vram_limit, headroom)

    def page_bytes(self, vbar_bytes: int) -> int:
        if not self.virtual_memory:  # weights then do not straddle pages, so large ones waste much
            return self.granularity
        return sizing.page_bytes(vbar_bytes, self.limits, self.granularity)

    def set_settle(self, settle_ns: int) -> None:
        self.library.aimdo_device_set_settle(self.handle, settle_ns)

    # ---- Clients, and the ring that they share ----

    def admit(self, client: Client) -> None:
        with lock:
            self.clients.add(client)

    def client_left(self) -> None:
        self.replan()
        self.rest_ring()
        if not self.is_capturing():
            self.workspaces.drop()
        if self.spilling:
            self.library.aimdo_threads_stop_lingering()
            self.spilling.rest()

    def replan(self, grown: Callable[[], sizing.Demand] | None = None) -> None:
        """Sizes the ring and staging for the clients that there are now. Giving the demand of one
        that has changed saves asking the others, but shrinks nothing."""
        with lock:
            demands = [self._demand, grown()] if grown else [each.demand() for each in self.clients]
            self._demand = sizing.greatest(demands)
            self.plan = sizing.transfer_plan(self._demand, self.limits, self.granularity)
            ram_share = self.limits.ram_limit // self._settings.device_count
            self.plan.staging_bytes = min(self.plan.staging_bytes, ram_share)
            self.library.call("transfer_set_plan", self.handle, ctypes.byref(self.plan))

    def rest_ring(self) -> None:
        self.library.call("transfer_rest", self.handle)

    def wait(self) -> None:
        """For all the work that is queued on it."""
        self.library.call("device_wait", self.handle)

    def order_streams(self, later: int, earlier: int) -> None:
        """What is queued on the first from now on waits for what is queued on the second."""
        self.library.call("transfer_order", self.handle, later, earlier)

    def wait_for_uploads(self) -> None:
        """Until none reads host memory."""
        self.library.call("transfer_drain", self.handle)

    # ---- RAM ----

    def ram_for_copies(self) -> int:
        """What the budget has left for bytes that are elsewhere too. May be less than nothing."""
        return int(self.library.aimdo_ram_room_for_copies())

    def has_ram_for(self, size: int) -> bool:
        """For such a copy."""
        return size <= self.ram_for_copies()

    def can_lock_copy(self, size: int) -> bool:
        """Or a file's pages, which count as one."""
        return size <= self.lockable_bytes() and self.has_ram_for(size)

    def system_has_ram_for(self, size: int) -> bool:
        """For the only copy of the program's own bytes, which `ram_limit` does not bound."""
        return bool(size <= self.library.aimdo_ram_room_for_program())

    def unlock_weights(self, size: int) -> None:
        """Frees about that much of the budget, if locks of files and copies of them hold it."""
        if size > 0:
            self.library.call("ram_unlock_weights", self.handle, size)

    def give_back_ram(self, idle_ns: int = 0) -> bool:
        """If there is an excess, and on the background thread. Returns whether it gave any."""
        library = self.library
        if library.aimdo_ram_own_bytes() and library.aimdo_ram_excess_bytes():
            with contextlib.suppress(AimdoError):  # as during a capture: a later poll will do it
                return ram_budget.give_back(library, self.handle, self._idlest_first, idle_ns)
        return False

    def _idlest_first(self) -> list[Client]:
        with lock:
            return sorted(self.clients, key=lambda client: client.last_active_at())

    # ---- Pressure ----

    def poll(self) -> None:
        """Measures free memory, and gives way if it is short."""
        self.library.aimdo_device_poll(self.handle)

    def waive_fences(self, waived: bool) -> None:
        """Lets this thread evict during a capture: it vouches that no queued work is harmed."""
        self.library.aimdo_waive_fences(waived)

    def report_fallbacks(self) -> None:
        notices = self.library.aimdo_device_take_notices(self.handle)
        if notices & native.REFUSED_LOCKS and not self.transfers().staging_bytes:
            notices &= ~native.REFUSED_LOCKS
        for bit, message in native.NOTICES.items() if notices else ():
            if notices & bit:
                warn_once(message)

    def note_out_of_memory(self) -> None:
        """Without hooks, that shows that the headroom is too small."""
        if self._blind_headroom:
            with lock:
                self._blind_headroom = min(2 * self._blind_headroom, self.total_bytes)
                self.follow(self._settings)

    def _poll_in_background(self) -> bool:
        if not self.is_capturing():
            self.workspaces.drop_if_unused()
        gave_ram, before = self.give_back_ram(ram_budget.IN_USE_NS), self.info()
        if not before.held_bytes:
            return gave_ram
        self.poll()
        gave_way: bool = self.info().evicted_bytes > before.evicted_bytes
        self.history.note_in_background()
        if show_progress := self.show_progress:
            show_progress()
        return gave_way or gave_ram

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
        self.follow(self._settings)
        warn_once(
            "cannot see torch's allocations, so weights give way only when free memory is polled, "
            f"and {format_size(self.limits.headroom)} is left free. If torch runs out of memory, "
            "try again, or raise aimdo.configure(headroom=...)."
        )
