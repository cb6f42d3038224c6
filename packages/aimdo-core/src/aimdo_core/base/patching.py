"""Stands in front of a library's functions, from the time that somebody else imports them.

Other offloaders write straight into a module's tables, so the module itself cannot notice in time.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, dict[Callable[[Any], None], None]] = {}  # in order


class _ImportWatcher:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            guard(spec.loader, "exec_module", _execute_and_tell)
        return spec


_watcher = _ImportWatcher()


def _execute_and_tell(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    for action in _waiting.pop(module.__name__, {}):
        action(module)


def when_loaded(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with that Python module: now, or once it has been imported."""
    if module := sys.modules.get(name):
        action(module)
        return
    _waiting.setdefault(name, {})[action] = None
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def guard(owner: object, name: str, instead: Callable[..., Any]) -> None:
    """Has `instead(the original, ...)` serve its calls, if this version of the library has it."""
    original = inspect.getattr_static(owner, name, None)
    is_of_class = isinstance(original, classmethod)
    original = (
        original.__func__ if isinstance(original, classmethod) else getattr(owner, name, None)
    )
    if original is None or hasattr(original, "guarded_by_aimdo"):
        return

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return instead(original, *args, **kwargs)

    vars(guarded)["guarded_by_aimdo"] = True
    setattr(owner, name, classmethod(guarded) if is_of_class else guarded)
