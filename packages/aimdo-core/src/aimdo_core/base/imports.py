"""Acts on a library once somebody else imports it, since we import none."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

_IS_IMPORTING = "_initializing"  # on a spec, which importlib sets while the module runs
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
    _act_on(module.__name__)


def _act_on(name: str) -> None:
    for action in _waiting.pop(name, {}):
        action(name)


class _Finishing(ModuleSpec):
    """Of a module whose import began before we could watch, as when it is what imports torch."""

    def __setattr__(self, attribute: str, value: object) -> None:
        super().__setattr__(attribute, value)
        if attribute == _IS_IMPORTING and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            if self.name in sys.modules:  # or it failed
                _act_on(self.name)


def _is_importing(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec and type(spec) is ModuleSpec and getattr(spec, _IS_IMPORTING, False):
        spec.__class__ = _Finishing
    return isinstance(spec, _Finishing) and getattr(spec, _IS_IMPORTING)


def when_imported(name: str, action: Callable[[str], None]) -> None:
    """Calls `action` with the name of that Python module: now, or once it has been imported."""
    if sys.modules.get(name) and not _is_importing(name):
        action(name)
        return
    _waiting.setdefault(name, {})[action] = None
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
