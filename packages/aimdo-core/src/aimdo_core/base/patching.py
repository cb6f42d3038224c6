"""The one owner of our patches to other libraries. It installs, lists and removes them."""

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from .errors import warn_once
from .imports import when_imported

Function = Callable[..., Any]
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which an extension may give its classes


@dataclass(frozen=True, eq=False)
class Patch:
    target: str  # "module:function" or "module:Class.method"
    wrapper: Function  # it gets the stock function, and then that function's arguments
    required: str = ""  # if it is: what goes wrong without it, and the remedy
    owner: object = None  # has the target's last name, and is patched in place of what it names
    exclusive: bool = False  # later patches of the target are left out, where they would nest

    @property
    def module(self) -> str:
        return self.target.rpartition(":")[0]  # ComfyUI names modules by their paths, as "C:..."


class _Installed(NamedTuple):
    patch: Patch
    owner: object
    name: str
    before: object  # None if it was inherited
    disable: Callable[[], None]


# By the patched function, which lives while it is in place or inside somebody else's wrapper.
_installed: dict[weakref.ref[Function], _Installed] = {}
_waiting: dict[Patch, None] = {}


def install(patches: Iterable[Patch]) -> None:
    """Each at once, or when its module is imported. May be repeated."""
    for patch in patches:
        if patch.owner is not None:
            _apply(patch, patch.owner)
            continue
        _waiting[patch] = None
        when_imported(patch.module, _apply_waiting)
        if patch.required and "." in patch.module:
            when_imported(patch.module.rpartition(".")[0], _report_missing_modules)


def installed() -> list[Patch]:
    return [each.patch for each in _live()]


def remove(patches: Iterable[Patch]) -> None:
    """May be repeated. One that somebody has wrapped or kept only passes its calls on."""
    for patch in reversed(list(patches)):
        _waiting.pop(patch, None)
        for function, each in _installed.copy().items():
            if each.patch is patch:
                _undo(function, each)


def skip(*args: Any, **kwargs: Any) -> None:
    """The wrapper for a function that is to do nothing."""


def wrap(stock: Function, wrapper: Function) -> tuple[Function, Callable[[], None]]:
    """The patched function, and what disables its wrapper."""

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    def disable() -> None:
        nonlocal wrapper
        wrapper = lambda stock, /, *args, **kwargs: stock(*args, **kwargs)  # noqa: E731

    return patched, disable


def _live() -> list[_Installed]:
    return [each for function, each in _installed.copy().items() if function()]


def _apply_waiting(module: str) -> None:
    for patch in [each for each in _waiting.copy() if each.module == module]:
        owner: object = sys.modules[module]
        for name in patch.target.rpartition(":")[2].split(".")[:-1]:
            owner = getattr(owner, name, None)
        _waiting.pop(patch, None)
        _apply(patch, owner)


def _report_missing_modules(package: str) -> None:
    for patch in _waiting.copy():
        if patch.module.rpartition(".")[0] == package and not find_spec(patch.module):
            _report(patch)


def _report(patch: Patch) -> None:
    if patch.required:
        warn_once(f"{patch.target} is missing, so {patch.required}")


def _apply(patch: Patch, owner: object) -> None:
    name = re.split("[:.]", patch.target)[-1]
    is_immutable = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE
    if (held := inspect.getattr_static(owner, name, None)) is None or is_immutable:
        _report(patch)
        return
    holder = next((each for each in getattr(owner, "__mro__", ()) if name in vars(each)), owner)
    earlier = [each.patch for each in _live() if each.owner is holder and each.name == name]
    if any(each.exclusive or each.wrapper is patch.wrapper for each in earlier):
        return
    is_described = isinstance(held, (classmethod, staticmethod))
    stock = held.__func__ if is_described else getattr(owner, name)
    # Once it is overridden, that refuses the arguments which it used to ignore.
    patched, disable = wrap(skip if stock is object.__init__ else stock, patch.wrapper)
    function = weakref.ref(patched)
    record = _Installed(patch, owner, name, vars(owner).get(name), disable)
    try:
        _installed[function] = record
        setattr(owner, name, type(held)(patched) if is_described else patched)
    except BaseException:  # after Ctrl-C, a traceback may keep it alive although it is not in place
        _undo(function, record)
        raise


def _undo(function: weakref.ref[Function], record: _Installed) -> None:
    _, owner, name, before, disable = record
    disable()
    held = vars(owner).get(name)
    if held is not None and getattr(held, "__func__", held) is function():
        delattr(owner, name) if before is None else setattr(owner, name, before)
    _installed.pop(function, None)
