"""Chooses and loads the plugin."""

import contextlib
import os
from importlib import metadata

from aimdo_core import VERSION
from aimdo_core.errors import BackendError
from aimdo_core.plugin import Plugin

from ._vendor import detect_vendor

ENTRY_POINT_GROUP = "aimdo.backends"
NAMES = ("cuda", "rocm", "sim")

_vendor, _reason = detect_vendor()
_plugin: Plugin | None = None


def install_command(name: str) -> str:
    # By path, because nothing of ours is on PyPI and a bare name could fetch a stranger's.
    paths = " ".join(
        f"./packages/{package}" for package in ("aimdo-core", f"aimdo-{name}", "aimdo")
    )
    return f"in a checkout of aimdo, run: pip install {paths}"


def _choose() -> tuple[str, str]:
    """The plugin's name, and why."""
    requested = os.environ.get("AIMDO_BACKEND", "").strip().lower()
    if requested in NAMES:
        return requested, f"AIMDO_BACKEND is {requested}"
    if requested == "none":
        raise BackendError("AIMDO_BACKEND is none, which turns aimdo off: unset it")
    if requested:
        raise BackendError(f"AIMDO_BACKEND={requested!r} is unknown: use cuda, rocm, sim or none")
    if not _vendor:
        raise BackendError(
            f"{_reason}. Install a GPU build of torch (see pytorch.org). Or, for the simulator, "
            f"set AIMDO_BACKEND=sim and, {install_command('sim')}"
        )
    return _vendor, _reason


def _load(name: str, reason: str) -> Plugin:
    entries = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in entries.names:
        others = f" (only {', '.join(sorted(entries.names))})" if entries else ""
        remedy = (
            "This version has no AMD plugin"
            if name == "rocm"
            else f"To get it, {install_command(name)}"
        )
        raise BackendError(f"{reason}, but aimdo-{name} is not installed{others}. {remedy}")
    try:
        plugin: Plugin = entries[name].load()
        if plugin.version != VERSION:
            raise BackendError(f"it is version {plugin.version}, but aimdo is {VERSION}")
        plugin._library  # noqa: B018  # loads it, and checks its ABI
    except Exception as error:
        raise BackendError(
            f"aimdo-{name} cannot be used: {error}. To reinstall it, "
            f"{install_command(name)} --force-reinstall"
        ) from error
    return plugin


def backend() -> Plugin:
    """The loaded plugin, whose `name` is "cuda", "rocm" or "sim". Or raises, with the remedy."""
    global _plugin
    if not _plugin:
        _plugin = _load(*_choose())
    return _plugin


def use_simulator() -> None:
    """Only before any device has been opened."""
    global _plugin
    _plugin = _load("sim", "there is no GPU to use, so the demo needs the simulator")


# A failure is met again, and raised, at first use.
with contextlib.suppress(Exception):
    backend()
