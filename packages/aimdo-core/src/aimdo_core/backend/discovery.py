"""Chooses and loads the plugin."""

import contextlib
import os
from importlib import metadata

from aimdo_core import VERSION
from aimdo_core.base.errors import BackendError

from .installing import install_command, reinstall_command
from .plugin import Plugin, library_of
from .vendor import detect_vendor

ENTRY_POINT_GROUP = "aimdo.backends"
NAMES = ("cuda", "rocm", "sim")

vendor, vendor_reason = detect_vendor()
_plugin: Plugin | None = None


def installed() -> dict[str, metadata.EntryPoint]:
    """Of two with one name, the first on the path, as for an import."""
    entries = list(metadata.entry_points(group=ENTRY_POINT_GROUP))
    return {entry.name: entry for entry in reversed(entries)}


def choose() -> tuple[str, str]:
    """The plugin's name, and why."""
    requested = os.environ.get("AIMDO_BACKEND", "").strip().lower()
    if requested in NAMES:
        return requested, f"AIMDO_BACKEND is {requested}"
    if requested == "none":
        raise BackendError("AIMDO_BACKEND is none, which turns aimdo off: unset it")
    if requested:
        raise BackendError(f"AIMDO_BACKEND={requested!r} is unknown: use cuda, rocm, sim or none")
    if not vendor:
        simulator = "" if "sim" in installed() else f" and {install_command('sim')}"
        raise BackendError(
            f"{vendor_reason}. Install the build of torch for your GPU, with the command from "
            f"pytorch.org/get-started. Or, for the simulator, set AIMDO_BACKEND=sim{simulator}"
        )
    return vendor, vendor_reason


def load(entry: metadata.EntryPoint) -> Plugin:
    """An installed plugin, checked."""
    name = entry.name
    try:
        # Before the import, which in another version may fail in obscure ways.
        if entry.dist and entry.dist.version != VERSION:
            raise BackendError(f"it is version {entry.dist.version}, but aimdo is {VERSION}")
        plugin: Plugin = entry.load()
        library_of(plugin)  # loads it, and checks its ABI
    except Exception as error:
        raise BackendError(
            f"aimdo-{name} cannot be used: {error}. To reinstall aimdo, {reinstall_command()}"
        ) from error
    return plugin


def _require(name: str, reason: str) -> Plugin:
    entries = installed()
    if name not in entries:
        others = f" (only {', '.join(sorted(entries))})" if entries else ""
        raise BackendError(
            f"{reason}, but aimdo-{name} is not installed{others}. "
            f"To get it, {install_command(name)}"
        )
    return load(entries[name])


def backend() -> Plugin:
    """The loaded plugin, whose `name` is "cuda", "rocm" or "sim". Or raises, with the remedy."""
    global _plugin
    if not _plugin:
        _plugin = _require(*choose())
    return _plugin


def use(name: str, reason: str) -> Plugin:
    """Overrides the choice, which is possible only before any device has been opened."""
    global _plugin
    if _plugin and _plugin.name == name:
        return _plugin
    if _plugin and library_of(_plugin).in_use:
        raise BackendError(f"{reason}, but this process is using aimdo-{_plugin.name} already")
    _plugin = _require(name, reason)
    return _plugin


# A failure is met again, and raised, at first use.
with contextlib.suppress(Exception):
    backend()
