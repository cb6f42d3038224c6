"""Frees the modules that only our patches still refer to.

A patch is a method that is bound to its module and stored in it. That is a cycle, which would keep
a deleted model's memory until Python's collector came by. A weak reference would not do, since
`offload(build()).forward(x)` must keep its module alive.
"""

import functools
import sys
import weakref
from collections.abc import Iterator
from itertools import repeat

from torch import nn

from aimdo_core.base import background
from aimdo_core.device.registry import open_devices

from .records import RECORD, without_overrides

# By id, since a module may define its own equality.
_roots = weakref.WeakValueDictionary[int, nn.Module]()
_patched = weakref.WeakValueDictionary[int, nn.Module]()
_Table = weakref.WeakValueDictionary[int, nn.Module]


def watch(module: nn.Module, *, is_root: bool) -> None:
    _patched[id(module)] = module
    if is_root:
        _roots[id(module)] = module
        _start_polling()


def _orphans(table: _Table) -> list[weakref.ref[nn.Module]]:
    """Runs no Python while it holds a module. Another thread could collect meanwhile, and a model
    that was garbage would survive."""
    references = table.valuerefs()

    def modules() -> Iterator[object]:
        return map(weakref.ref.__call__, references)

    attributes = map(getattr, modules(), repeat("__dict__"), repeat({}))
    records = map(dict.get, attributes, repeat(RECORD))
    patches = map(len, map(getattr, records, repeat("replaced"), repeat(())))
    counts = list(zip(references, map(sys.getrefcount, modules()), patches, strict=True))
    # One reference is getrefcount's own.
    return [module for module, holders, ours in counts if ours and holders - 1 <= ours]


def _free(table: _Table) -> bool:
    """Returns whether any was freed. A patch that somebody holds goes on working."""
    orphans = _orphans(table)
    for orphan in orphans:
        without_overrides(getattr(orphan(), "__dict__", {}))
    return bool(orphans)


def free_orphans() -> None:
    while _free(_patched):  # a module's parts are orphans only once it is gone
        pass


def _is_safe_in_background() -> bool:
    return not any(device.is_capturing() for device in open_devices())


def wait_until_freed() -> None:
    """Unlike `free_orphans`, it includes one that the poll has begun to free."""
    if _is_safe_in_background():
        background.wait_for(free_orphans)


def _poll() -> bool:
    if _is_safe_in_background() and _free(_roots):
        free_orphans()
    return False


@functools.cache
def _start_polling() -> None:
    background.watch(_poll, lambda: None)
