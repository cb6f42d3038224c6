"""A background thread for finalisers' work, and for the slow poll of free memory.

A finaliser can run on any thread, inside any lock, or during a graph capture, so it only enqueues.
Ours run no Python, in which Ctrl-C would be swallowed and the work lost. And Ctrl-C never reaches
this thread, so no task is left half done.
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

Task = Callable[[], object]

# The only lock that a task may wait for.
tasks_lock = threading.RLock()
_tasks: deque[Task] = deque()  # each stays until it is done
# Unlike an Event, safe to ring from a finaliser. A lock in it is released after the next round.
_bell: "SimpleQueue[object]" = SimpleQueue()
_polls: list[Callable[[], bool]] = []
_at_exit: list[Task] = []
_unstarted = threading.Lock()
_stopped = False


class _Finaliser(weakref.ref[object]):
    """Its callback is a function of C's, which is given this object."""

    task: Task
    ringer: weakref.ref[object]
    _as_parameter_: int  # what ctypes passes for it
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self) -> None:
        self.task()
        _finalisers.discard(self)


_finalisers: set[_Finaliser] = set()


def after_collection(owner: object, task: Task) -> None:
    """`task` must not refer to `owner`. It runs again later if it raises an AimdoError."""
    _start()
    ringer = weakref.ref(owner, _bell.put)  # the latest callback runs first
    finaliser = _Finaliser(owner, _tasks.append)
    finaliser.task, finaliser.ringer = task, ringer
    _finalisers.add(finaliser)


def at_collection(
    owner: object, free: Callable[..., object], handle: int, kept: object = None
) -> None:
    """Calls a native function that never waits for Python, there and then. `kept` outlasts that."""
    finaliser = _Finaliser(owner, free)
    finaliser._as_parameter_ = handle
    after_collection(owner, [finaliser, kept].clear)


def catch_up() -> None:
    """Waits for the pending tasks, unless they might wait for us: as in a signal handler."""
    if not _tasks or threading.current_thread() is _thread or tasks_lock._is_owned():  # type: ignore[attr-defined]
        return
    done = threading.Lock()
    done.acquire()
    _bell.put(done)
    while not _stopped and not done.acquire(timeout=1):
        pass


def wait_for(task: Task) -> None:
    """Runs it between polls, so that none of them holds what it looks at."""
    _tasks.append(task)
    _bell.put(None)
    catch_up()


def _do_tasks() -> None:
    failed = 0
    while len(_tasks) > failed:
        try:
            _tasks[failed]()
        except AimdoError:
            failed += 1
            continue
        except Exception:
            logger.exception("aimdo: could not free something; please report this")
        del _tasks[failed]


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
        _do_tasks()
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
    for at_exit in _at_exit:
        at_exit()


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


def watch(poll: Callable[[], bool], at_exit: Task) -> None:
    """Calls `poll` a few times a second, and more often if it says that it gave way. Calls
    `at_exit`, which may not raise, at exit."""
    _polls.append(poll)
    _at_exit.append(at_exit)
    _start()
