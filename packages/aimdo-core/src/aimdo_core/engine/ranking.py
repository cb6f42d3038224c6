"""Which of a device's models are idle, and so give their memory to one that runs."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .model import Model
    from .placement import Placement

# Another model is idle once it has sat out this many of our passes,
IDLE_PASSES = 2
# or has rested for this long, and several times as long as it last rested.
IDLE_SECONDS = 2.0
IDLE_RESTS = 4
# With more models than this, not every pass looks at them all.
MODELS_PER_PASS = 16


class Activity:
    def __init__(self) -> None:
        self.starts: deque[float] = deque(maxlen=IDLE_PASSES + 1)
        self.active_at = time.monotonic()
        self.last_rest = 0.0

    def begin_pass(self) -> None:
        now = time.monotonic()
        self.last_rest, self.active_at = now - self.active_at, now
        self.starts.append(now)

    def end_pass(self) -> None:
        self.active_at = time.monotonic()


def _has_been_idle(other: Model, beside: Model) -> bool:
    if other.calls:
        return False
    starts, theirs = beside.activity.starts, other.activity
    sat_out = len(starts) > IDLE_PASSES and theirs.active_at < starts[0]
    rested = time.monotonic() - theirs.active_at
    return sat_out or rested > max(IDLE_SECONDS, IDLE_RESTS * theirs.last_rest)


def _others(model: Model) -> Iterator[tuple[Model, Placement]]:
    models = model.device.models
    return ((each, each.placement) for each in models if each is not model and each.placement)


def any_active_is_short(model: Model) -> bool:
    return any(
        theirs.is_short() and not _has_been_idle(other, model) for other, theirs in _others(model)
    )


def demote_idle(model: Model) -> int:
    """Returns the bytes that they hold, which this model's faults can then take."""
    device = model.device
    device.passes_unranked += 1
    if (
        device.passes_unranked * MODELS_PER_PASS < len(device.models)
        and time.monotonic() - device.ranked_at < IDLE_SECONDS
    ):
        return 0
    device.passes_unranked, device.ranked_at = 0, time.monotonic()
    held_bytes = 0
    for other, placement in sorted(_others(model), key=lambda pair: -pair[0].activity.active_at):
        if _has_been_idle(other, model):
            placement.deprioritize()
            held_bytes += placement.residency().resident_bytes
    return held_bytes
