"""Frees the modules that only our patches still refer to.

A patch is a method that is bound to its module and stored in it. That is a cycle, which would keep
a deleted model's memory until Python's collector came by. A weak reference would not do, since
`offload(build()).forward(x)` must keep its module alive.
"""

import functools
import sys
import weakref

from torch import nn

from aimdo_core.base import background
from aimdo_core.device.registry import open_devices

from .records import RECORD, without_patches

# By id, since a module may define its own equality.
_roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_patched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_Table = weakref.WeakValueDictionary[int, nn.Module]


def watch(module: nn.Module, *, is_root: bool) -> None:
    _patched[id(module)] = module
    if is_root:
        _roots[id(module)] = module
        _start_polling()


def _is_orphan(module: weakref.ref[nn.Module]) -> bool:
    record = getattr(module(), "__dict__", {}).get(RECORD)
    if not record:
        return False
    # One reference is getrefcount's own.
    return sys.getrefcount(module()) - 1 <= len(record.replaced)


def _free(table: _Table) -> bool:
    """Returns whether any was freed. A patch that somebody holds goes on working."""
    orphans = list(filter(_is_orphan, table.valuerefs()))
    for orphan in orphans:
        without_patches(getattr(orphan(), "__dict__", {}))
    return bool(orphans)


def free_orphans() -> None:
    while _free(_patched):  # a module's parts are orphans only once it is gone
        pass


def _poll() -> bool:
    if not any(device.is_capturing() for device in open_devices()) and _free(_roots):
        free_orphans()
    return False


@functools.cache
def _start_polling() -> None:
    background.watch(_poll, lambda: None)
