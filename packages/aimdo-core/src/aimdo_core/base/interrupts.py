"""Ways to take and to undo that Ctrl-C cannot cut in two.

It arrives as any Python function begins or ends, an `__exit__` included. So a context manager that
is written in Python may never undo its work, or do so much later, when it is collected.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from operator import methodcaller
from typing import TypeVar

Result = TypeVar("Result")


def holding(locks: Sequence["threading.RLock"], action: Callable[[], Result]) -> Result:
    """No Python runs between one lock and the next."""
    taken: list[bool] = []
    releases = map(methodcaller("release"), compress(locks, taken))
    try:
        taken.extend(map(methodcaller("acquire"), locks))
        return action()
    finally:
        list(releases)


def then_always(action: Callable[[], Result], undo: Callable[[], object]) -> Result:
    """`undo` may be cut short and repeated, and may follow only a part of `action`."""
    try:
        try:
            return action()
        finally:
            undo()
    except BaseException:  # a signal's handler may raise anything
        undo()
        raise


def if_free(lock: "threading.RLock", action: Callable[[], object]) -> None:
    """Does it under the lock, unless another thread has that."""
    if lock._is_owned():  # type: ignore[attr-defined]
        action()
        return
    try:
        if lock.acquire(blocking=False):
            action()
    finally:
        try:  # noqa: SIM105, since Ctrl-C could come in any call before the release
            lock.release()
        except RuntimeError:
            pass
