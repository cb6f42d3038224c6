"""The state behind `comfy_aimdo`. It lives here so that reloading those modules loses nothing."""

import ctypes
import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from aimdo_core.backend.native import Library
from aimdo_core.backend.plugin import Plugin, library_of, runtime_of
from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError
from aimdo_core.base.sizes import MIB
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import open_device
from aimdo_core.memory import copies
from aimdo_core.memory.native_vbar import UsersVbar

DEFAULT_HEADROOM = 256 * MIB
NO_LIMIT = (1 << 64) - 1

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Failure(AimdoError, RuntimeError):
    """ComfyUI catches RuntimeError, whatever went wrong."""


def failing_plainly(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except (AimdoError, OSError) as error:
            if isinstance(error, RuntimeError):
                raise
            raise Failure(f"aimdo: {function.__qualname__}: {error}") from error

    return wrapper


class SessionVbar(Protocol):
    """What the session needs of a ModelVBAR."""

    base_addr: int
    _native: UsersVbar
    # Add-ons read these two.
    _ptr: int
    _devctx: int

    def set_watermark_limit(self, size_bytes: float) -> None: ...
    def get_residency(self) -> list[int]: ...
    def get_watermark(self) -> int: ...
    def get_nr_pages(self) -> int: ...
    def loaded_size(self) -> int: ...
    def close(self) -> None: ...


class DeviceMemory(Protocol):
    """What a tensor needs of the ModelVBAR or the VRAMBuffer that it lies in."""

    @property
    def _torch_device(self) -> Any: ...
    def _contains(self, address: int) -> bool: ...
    def _export(self, storage: Any) -> None: ...


class LayerProxy(ABC):
    """Takes a VBAR's place in the allocation of one layer that is on the engine."""

    @abstractmethod
    def fault(self) -> tuple[int, int]: ...
    @abstractmethod
    def unpin(self) -> None: ...


class ManagedModel(Protocol):
    """A model that is on the engine."""

    device: Device

    def held_bytes(self) -> int: ...
    def free(self, size: int) -> int: ...
    def rest(self) -> None: ...


class Lib:
    """What add-ons look for in `lib`."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin, self._name = plugin, str(library_of(plugin).path)

    def vbars_reset_watermark_limits(self, devctx: int) -> None:
        for vbar in open_vbars():
            if vbar._devctx == devctx:
                vbar.set_watermark_limit(0)

    def vbar_get_residency(self, devctx: int, pointer: int, flags: Any, count: int) -> None:
        for vbar in open_vbars():
            if vbar._ptr == pointer:
                pages = bytes(vbar.get_residency()[:count])
                ctypes.memmove(flags, pages, len(pages))


lib: Lib | None = None
simple_headroom = DEFAULT_HEADROOM
# By ordinal: each attached device, and its extra headroom.
attached: dict[int, tuple[Device, int]] = {}
# And the extra headroom of those that are not opened until they are used.
waiting: dict[int, int] = {}
vbars = weakref.WeakSet[SessionVbar]()
managed_models = weakref.WeakSet[ManagedModel]()
# What is to follow the attaching of devices.
after_attaching: list[Callable[[], None]] = []
_memories = weakref.WeakSet[DeviceMemory]()
# Not the devices' lock, for a pageout callback may wrap pointers while another thread has that.
_memories_lock = threading.RLock()


def module_attribute(name: str) -> Lib | None:
    """A module's `__getattr__`, by which `lib` is right whenever it was imported."""
    if name != "lib":
        raise AttributeError(f"this comfy_aimdo module has no attribute {name!r}")
    return lib


def plugin() -> Plugin:
    if not lib:
        raise Failure("aimdo is not initialised: call comfy_aimdo.control.init() first")
    return lib._plugin


def library() -> Library:
    return library_of(plugin())


def devices() -> list[Device]:
    return [device for device, _ in list(attached.values())]


def device(index: int | None) -> Device:
    """None is the first, since the simulator's tensors have no index."""
    if index is not None and index in waiting:
        _open(index, waiting[index])
    entry = next(iter(attached.values()), None) if index is None else attached.get(index)
    if not entry:
        raise Failure(f"device {index} is not attached: call comfy_aimdo.control.init_devices()")
    return entry[0]


def open_vbars() -> list[SessionVbar]:
    with lock:
        return [vbar for vbar in vbars if not vbar._native.closed]


def add_memory(memory: DeviceMemory) -> None:
    with _memories_lock:
        _memories.add(memory)


def owner_of(address: int) -> DeviceMemory | None:
    with _memories_lock:
        return next((memory for memory in list(_memories) if memory._contains(address)), None)


def apply_headroom() -> None:
    with lock:
        for device, extra in attached.values():
            chosen = os.environ.get("AIMDO_HEADROOM", "").strip()
            shortfall = 0 if chosen else max(0, DEFAULT_HEADROOM - device.limits.headroom)
            limit = max(0, device.total_bytes - simple_headroom - extra)
            device.hold_back(min(extra + shortfall, device.total_bytes), limit)


def _open(ordinal: int, extra_headroom: int) -> None:
    opened = open_device(plugin(), ordinal)
    if not opened.virtual_memory:
        raise Failure(f"device {ordinal} has no virtual memory API, which dynamic VRAM needs")
    with lock:
        attached[ordinal] = (opened, extra_headroom)
        waiting.pop(ordinal, None)
        apply_headroom()


def attach(wanted: list[tuple[int | None, int]]) -> None:
    """ComfyUI names every GPU, and opening one takes memory on it. So only the first is opened."""
    resolve = runtime_of(plugin()).resolve
    waiting.update({resolve(index)[0]: extra for index, extra in wanted})
    _open(*next(iter(waiting.items())))


def detach() -> None:
    waiting.clear()
    for vbar in open_vbars():
        vbar.close()
    background.catch_up()
    while attached:
        device, _ = attached.popitem()[1]
        device.pageouts.stop()
        with lock:
            device.hold_back(0, NO_LIMIT)
            copies.drop_staging(device)
