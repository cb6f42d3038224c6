"""Changes to other libraries that last for one call."""

import os
from typing import Any, Protocol

_ABSENT = object()


class Change(Protocol):
    def make(self) -> None: ...

    def undo(self) -> None:
        """May be repeated, and need not follow `make`. It keeps what others have set since."""


class Attribute:
    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._before: Any = vars(owner).get(name, _ABSENT)

    def make(self) -> None:
        setattr(self._owner, self._name, self._value)

    def undo(self) -> None:
        if vars(self._owner).get(self._name, _ABSENT) is not self._value:
            return
        if self._before is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._before)


class Variable:
    """Of the environment."""

    def __init__(self, name: str, value: str) -> None:
        self._name, self._value, self._before = name, value, os.getenv(name)

    def make(self) -> None:
        os.environ[self._name] = self._value

    def undo(self) -> None:
        if os.getenv(self._name) != self._value:
            return
        if self._before is None:
            del os.environ[self._name]
        else:
            os.environ[self._name] = self._before


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def without_effect(owner: object, name: str) -> list[Change]:
    """Has that function do nothing, if this version of the library has it."""
    return [Attribute(owner, name, _nothing)] if hasattr(owner, name) else []
