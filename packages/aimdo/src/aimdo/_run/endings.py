"""Runs an action at the two ends of a process that skip `atexit`: SIGTERM and `os._exit`."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aimdo_core.base.patching import Patch, install

# The action may wait for a thread that hangs. Docker allows ten seconds before it kills.
PATIENCE_SECONDS = 8
_before_exit: dict[int, Callable[[], None]] = {}  # by process, since a forked one inherits this


def _act_and_end(action: Callable[[], None], end: Callable[[], None]) -> None:
    try:
        with suppress(RuntimeError):  # no thread starts once Python is shutting down
            timer = threading.Timer(PATIENCE_SECONDS, end)
            timer.daemon = True
            timer.start()
        action()
    finally:
        end()


def before_hard_exit(action: Callable[[], None]) -> None:
    """Of this process. That is also how multiprocessing ends one that it has forked."""
    _before_exit[os.getpid()] = action
    install([Patch("os:_exit", _exit)])


def _exit(stock: Any, status: int) -> None:
    if action := _before_exit.get(os.getpid()):
        _act_and_end(action, partial(stock, status))
    stock(status)


class Termination:
    """Stands in for SIGTERM's default action, and shows as that. So it also follows a handler of
    the program's that raises the signal again, and is not called by one that calls the former."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._set, self._get = action, signal.signal, signal.getsignal
        install([Patch("signal:signal", self._signal), Patch("signal:getsignal", self._getsignal)])
        if hasattr(os, "register_at_fork"):
            # A handler waits for native code to return, which would keep a pool's workers alive.
            os.register_at_fork(after_in_child=partial(self._swap, self, signal.SIG_DFL))
        self.watch()

    def watch(self) -> None:
        self._swap(signal.SIG_DFL, self)

    def __call__(self, number: int, frame: object) -> None:
        def end() -> None:
            ctypes.pythonapi.PyOS_setsig(number, None)  # the default, from any thread
            signal.raise_signal(number)

        # A worker may get it twice: with its whole group, and from its parent.
        self._set(number, signal.SIG_IGN)
        _act_and_end(self._action, end)

    def _swap(self, old: Any, new: Any) -> None:
        with suppress(ValueError):  # only the main thread may
            if self._get(signal.SIGTERM) is old:
                self._set(signal.SIGTERM, new)

    def _shown(self, handler: object) -> object:
        return signal.SIG_DFL if handler is self else handler

    def _signal(self, stock: Any, signalnum: int, handler: object) -> object:
        is_default = signalnum == signal.SIGTERM and handler == signal.SIG_DFL
        return self._shown(stock(signalnum, self if is_default else handler))

    def _getsignal(self, stock: Any, signalnum: int) -> object:
        return self._shown(stock(signalnum))
