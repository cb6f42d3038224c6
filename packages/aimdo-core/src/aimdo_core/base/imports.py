"""Acts on a library once somebody else imports it, since we import none."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting: dict[str, dict[Callable[[str], None], None]] = {}  # in order


class _ImportWatcher:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # Some loaders serve many modules.
        if spec and spec.loader and getattr(spec.loader.exec_module, "func", None) is not _execute:
            spec.loader.exec_module = partial(_execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


_watcher = _ImportWatcher()


def _execute(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    for action in _waiting.pop(module.__name__, {}):
        action(module.__name__)


def when_imported(name: str, action: Callable[[str], None]) -> None:
    """Calls `action` with the name of that Python module: now, or once it has been imported."""
    if sys.modules.get(name):
        action(name)
        return
    _waiting.setdefault(name, {})[action] = None
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
