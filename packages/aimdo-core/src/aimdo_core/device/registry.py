"""The devices that this process has opened, and the settings that all of them share."""

import os

from aimdo_core.backend.plugin import Plugin, runtime_of
from aimdo_core.base import background
from aimdo_core.base.errors import UsageError

from .device import Device, Settings, lock
from .settings import Value

_devices: dict[int, Device] = {}
_chosen: dict[str, Value] = {}
_forked = False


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
        for client in device.clients:
            client.let_go_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def open_device(plugin: Plugin, requested: object) -> Device:
    check_not_forked()
    ordinal, torch_device = runtime_of(plugin).resolve(requested)
    background.catch_up()
    with lock:
        if ordinal not in _devices:
            others, chosen_settings = open_devices(), Settings(_chosen, len(_devices) + 1)
            _devices[ordinal] = Device(plugin, ordinal, torch_device, chosen_settings)
            for other in others:
                other.follow(chosen_settings)
        return _devices[ordinal]


def open_devices() -> list[Device]:
    check_not_forked()
    with lock:
        return list(_devices.values())


def configure(changes: dict[str, Value | None]) -> None:
    """Applies all of the changes to every device, or none. `None` goes back to the default."""
    global _chosen
    background.catch_up()
    with lock:
        chosen = {name: size for name, size in (_chosen | changes).items() if size is not None}
        chosen_settings = Settings(chosen, len(_devices))
        for device in open_devices():
            device.limits_under(chosen_settings)  # which may refuse them
        _chosen = chosen
        for device in open_devices():
            device.follow(chosen_settings)
    for device in open_devices() if "ram_limit" in changes else ():
        background.wait_for(device.give_back_ram)
