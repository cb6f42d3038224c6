"""Who may read resident weights with no native call. native/device/hazard.h has the protocol.

The core has one set of words for it, so the first thread to be in a call of a model has the turn.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from aimdo_core.backend.native import HAZARD_END

# The hazard's words, the epoch, the weight's addresses and its model; then a plain tensor over
# them, and whether that requires gradients. One flat tuple, since each object costs a cache miss.
# A packed weight's tensor is over a workspace, and its ticket ends with how to unpack it there.
Ticket = tuple[Any, int, int, int, Any, Any, bool, Any]
NO_TICKET: Ticket = (object(), 0, 0, 0, None, None, False, None)


class Unpacking(NamedTuple):
    launch: Callable[[], object]
    stream: int
    workspace: tuple[int, int]  # its address and size


class _Reader(threading.local):
    words: memoryview | None = None  # while this thread has the turn


reader = _Reader()
_turn: tuple[int, object] | None = None


def take_turn(model: object, words: memoryview) -> None:
    """Until `end_turn`, if nobody has it. Both need the devices' lock."""
    global _turn
    if _turn is None:
        _turn = (threading.get_ident(), model)
        reader.words = words


def end_turn(model: object) -> None:
    global _turn
    if _turn == (threading.get_ident(), model):
        if reader.words is not None:
            reader.words[HAZARD_END] = 0
        reader.words = _turn = None
