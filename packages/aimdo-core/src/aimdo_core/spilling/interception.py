"""Shows a thread's operators to a handler, while that thread has a dispatch key of ours.

A dispatch mode would change results: composite operators pick other kernels under one, and
torch.compile skips its frames. This key is above autograd and autocast, so an operator arrives as
it was called, and runs as it would have. An allocator's hook can also turn it on.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Observer = Callable[[Any, Any, dict[str, Any], Any], None]  # which gets the result too

# Only torchdistx used it. `torch.tensor` turns it off, and so can still make a subclass.
_KEY_NAME = "DeferredInit"
KEY = internals.parse_dispatch_key(_KEY_NAME)
_KEYS = internals.DispatchKeySet(KEY)
# torch makes a subclass from their results, which it cannot once Python has seen those.
_UNSEEN = {"aten::alias", "aten::detach", "aten::empty.memory_format", "aten::lift_fresh"}
# torch's own, which take objects that Python cannot pass back, or no memory to speak of.
_UNSEEN_LIBRARIES = {*internals.COLLECTIVE_LIBRARIES, "profiler"}

_libraries: dict[str, Any] = {}
_served = set(_UNSEEN)


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()
# Whether the core has turned the key on for this thread. The first spiller sets it.
watchers: list[Callable[[], object]] = []


def observe(observer: Observer | None) -> None:
    """Shows it this thread's operators once they have run, until it is called with None."""
    if observer or _thread.observer:
        _thread.observer = observer
        internals.set_key_included(KEY, bool(observer or watchers[0]()))


def _operator_named(name: str) -> Any:
    library, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, library), packet), overload or "default")


_aten_operator_named = functools.cache(_operator_named)  # others may be defined anew


def is_on() -> bool:
    return bool(internals.is_key_included(KEY) and not internals.is_key_excluded(KEY))


def unseen() -> Any:
    """A C++ guard, within which operators go straight on."""
    return internals.excluding_dispatch_keys(_KEYS)


@never_compiled
def _kernel(handler: Handler, name: str, /, *args: Any, **kwargs: Any) -> Any:
    operator = (_aten_operator_named if name.startswith("aten:") else _operator_named)(name)
    with unseen(), internals.without_function_modes():  # which have had their turn
        observer = _thread.observer
        if observer and not watchers[0]():
            result = operator(*args, **kwargs)
        else:
            result = handler(operator, args, kwargs)
        if observer:
            observer(operator, args, kwargs, result)
        return result


def serve(handler: Handler) -> None:
    """Call it again for operators that were defined since. One fallback for all of them would
    be quicker to set up, but fails on tensor subclasses."""
    if not _libraries:
        _libraries["_"] = torch.library.Library("_", "IMPL")  # type: ignore[no-untyped-call]
        _libraries["_"].fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for name in set(internals.operator_names()) - _served:
        _served.add(name)
        if (library := name.partition(":")[0]) in _UNSEEN_LIBRARIES:
            continue
        if library not in _libraries:
            _libraries[library] = internals.dispatch_library("IMPL", library, "")
        _libraries[library].impl(name, _KEY_NAME, functools.partial(_kernel, handler, name), False)
