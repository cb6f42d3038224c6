"""The process's one budget for RAM, which the native core keeps. Here copies join and leave it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aimdo_core.backend.native import Library
from aimdo_core.base import background

if TYPE_CHECKING:
    from .client import Client

# What tensors have spilled to is reused within a block, unless their sizes have changed.
IN_USE_NS = 1_000_000_000

_copies: dict[weakref.ref[object], int] = {}


def _tell(library: Library) -> None:
    """The total, and not a change, so that Ctrl-C cannot leave it wrong for good."""
    library.aimdo_ram_set_callers_copies(sum(_copies.copy().values()))


def _forget(library: Library, key: weakref.ref[object]) -> None:
    _copies.pop(key, None)
    _tell(library)


def count_copy(library: Library, owner: object, size: int) -> None:
    """Until the owner is collected. May be repeated."""
    if (key := weakref.ref(owner)) not in _copies:
        background.after_collection(owner, partial(_forget, library, key))
        _copies[key] = size
    _tell(library)


def give_back(
    library: Library, device: int, list_clients: Callable[[], list[Client]], idle_ns: int
) -> bool:
    """The excess, in the order of what is cheapest to get again. Returns whether it gave any. For
    the background thread, which has freed all that it gave before it comes here again."""
    own_bytes, excess = library.aimdo_ram_own_bytes(), library.aimdo_ram_excess_bytes
    library.aimdo_spill_trim_idle(device, idle_ns)
    library.call("ram_unlock_weights", device, excess())
    left = wanted = excess()
    for client in list_clients() if wanted else ():
        if left > 0:
            left -= client.give_back_ram(left)
    return bool(left < wanted or library.aimdo_ram_own_bytes() < own_bytes)
