"""A background thread for finalisers' work, and for the slow poll of free memory.

A finaliser can run on any thread, inside any lock, or during a graph capture, so it only enqueues.
"""

import atexit
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from .errors import AimdoError

POLL_SECONDS = 0.25

Chore = Callable[[], None]

_chores: deque[Chore] = deque()
_bell: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe to ring from a finaliser
_working = threading.RLock()
_polls: list[Chore] = []
_farewells: list[Chore] = []
_unstarted = threading.Lock()
_stopped = False


def _enqueue(chore: Chore) -> None:
    _chores.append(chore)
    _bell.put(None)


def after_collection(owner: object, chore: Chore) -> None:
    """`chore` must not refer to `owner`. It runs again later if it raises an AimdoError."""
    _start()
    weakref.finalize(owner, _enqueue, chore).atexit = False


def catch_up() -> None:
    """Does the pending chores now. The caller must hold no lock of ours."""
    if _stopped:
        return
    with _working:
        failed = []
        while _chores:
            chore = _chores.popleft()
            try:
                chore()
            except AimdoError:
                failed.append(chore)
        _chores.extend(failed)


def _run() -> None:
    while not _stopped:
        with contextlib.suppress(Empty):
            _bell.get(timeout=POLL_SECONDS)
        catch_up()
        for poll in _polls:
            poll()


_thread = threading.Thread(target=_run, name="aimdo-janitor", daemon=True)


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


def watch(poll: Chore, farewell: Chore) -> None:
    """Calls `poll` a few times a second, and `farewell` at exit. Neither may raise."""
    _polls.append(poll)
    _farewells.append(farewell)
    _start()
