"""A background thread for finalisers' work, and for the slow poll of free memory.

A finaliser can run on any thread, inside any lock, or during a graph capture, so it only enqueues.
Ours run no Python, in which Ctrl-C would be swallowed and the work lost. And Ctrl-C never reaches
this thread, so no chore is left half done.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from _thread import LockType
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from .errors import AimdoError, logger

POLL_SECONDS = 0.25
# A program that has begun to take memory usually wants more, and gets only the headroom each time.
ALERT_POLL_SECONDS = 0.005
ALERT_SECONDS = 2.0

Chore = Callable[[], None]

# The only lock that a chore may wait for.
chores_lock = threading.RLock()
_chores: deque[Chore] = deque()  # each stays until it is done
# Unlike an Event, safe to ring from a finaliser. A lock in it is released after the next round.
_bell: "SimpleQueue[object]" = SimpleQueue()
_polls: list[Callable[[], bool]] = []
_farewells: list[Chore] = []
_unstarted = threading.Lock()
_stopped = False


class _Finaliser(weakref.ref[object]):
    """Its callback is a function of C's, which is given this object."""

    chore: Chore
    ringer: weakref.ref[object]
    _as_parameter_: int  # what ctypes passes for it
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self) -> None:
        self.chore()
        _finalisers.discard(self)


_finalisers: set[_Finaliser] = set()


def after_collection(owner: object, chore: Chore) -> None:
    """`chore` must not refer to `owner`. It runs again later if it raises an AimdoError."""
    _start()
    ringer = weakref.ref(owner, _bell.put)  # the latest callback runs first
    finaliser = _Finaliser(owner, _chores.append)
    finaliser.chore, finaliser.ringer = chore, ringer
    _finalisers.add(finaliser)


def at_collection(
    owner: object, free: Callable[..., object], handle: int, kept: object = None
) -> None:
    """Calls a native function that never waits for Python, there and then. `kept` outlasts that."""
    finaliser = _Finaliser(owner, free)
    finaliser._as_parameter_ = handle
    after_collection(owner, [finaliser, kept].clear)


def catch_up() -> None:
    """Waits for the pending chores, unless they might wait for us: as in a signal handler."""
    if not _chores or threading.current_thread() is _thread or chores_lock._is_owned():  # type: ignore[attr-defined]
        return
    done = threading.Lock()
    done.acquire()
    _bell.put(done)
    while not _stopped and not done.acquire(timeout=1):
        pass


def wait_for(chore: Chore) -> None:
    """Runs it between polls, so that none of them holds what it looks at."""
    _chores.append(chore)
    _bell.put(None)
    catch_up()


def _do_chores() -> None:
    failed = 0
    while len(_chores) > failed:
        try:
            _chores[failed]()
        except AimdoError:
            failed += 1
            continue
        except Exception:
            logger.exception("aimdo: could not free something; please report this")
        del _chores[failed]


def _poll() -> bool:
    gave_way = False
    for poll in _polls:
        try:
            gave_way |= poll()
        except Exception:
            logger.debug("aimdo: a poll failed", exc_info=True)
    return gave_way


def _run() -> None:
    polled_at, alert_until = time.monotonic(), 0.0
    while not _stopped:
        due_at = polled_at + (ALERT_POLL_SECONDS if polled_at < alert_until else POLL_SECONDS)
        waiter = None
        with contextlib.suppress(Empty):
            waiter = _bell.get(timeout=max(0, due_at - time.monotonic()))
        _do_chores()
        if isinstance(waiter, LockType):
            waiter.release()
        if time.monotonic() >= due_at:
            if _poll():
                alert_until = time.monotonic() + ALERT_SECONDS
            polled_at = time.monotonic()


_thread = threading.Thread(target=_run, name="aimdo-background", daemon=True)


def _stop() -> None:
    """Runs before the driver shuts down and host memory is freed under the workers."""
    global _stopped
    if _stopped:
        return
    _stopped = True
    _bell.put(None)
    _thread.join()
    for farewell in _farewells:
        farewell()


def _abandon() -> None:
    """A forked child has none of our threads, and must not touch the device."""
    global _stopped
    _stopped = True


def _start() -> None:
    if _unstarted.acquire(blocking=False):
        _thread.start()
        atexit.register(_stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_abandon)


def watch(poll: Callable[[], bool], farewell: Chore) -> None:
    """Calls `poll` a few times a second, and more often if it says that it gave way. Calls
    `farewell`, which may not raise, at exit."""
    _polls.append(poll)
    _farewells.append(farewell)
    _start()
