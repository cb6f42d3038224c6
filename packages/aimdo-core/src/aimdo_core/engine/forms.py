"""What the policies share that choose between a smaller form of a model and a faster one."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aimdo_core.device.device import lock

from .segment import Segment

if TYPE_CHECKING:
    from .model import Model

# A change of form takes seconds, so the reason for it must have lasted some times as long.
PATIENCE_PASSES = 3
PATIENCE_SECONDS_PER_BYTE = 1e-9
MAX_DOUBLINGS = 4
# If more than this share of a model changes form, the rest is laid out anew with it.
MOST_KEPT_IN_PLACE = 1 / 4


class Patience:
    """Counts the passes for which the other form has seemed better. Each change doubles it."""

    def __init__(self) -> None:
        self._changes, self._passes, self._since = 0, 0, 0.0

    def start_again(self) -> None:
        self._passes = 0

    def has_run_out(self, model_bytes: int) -> bool:
        """After one more such pass. If so, the form is taken to change."""
        if not self._passes:
            self._since = time.monotonic()
        self._passes += 1
        patience = 1 << min(self._changes, MAX_DOUBLINGS)
        seconds = patience * PATIENCE_SECONDS_PER_BYTE * model_bytes
        if self._passes < patience * PATIENCE_PASSES or time.monotonic() - self._since < seconds:
            return False
        self._changes, self._passes = self._changes + 1, 0
        return True


def fits_unpacked(model: Model) -> bool:
    """Whether the device has room for its true bytes, before it has run."""
    device, placement = model.device, model.placement
    wanted = sum(segment.size for segment in model.segments.whole())
    held_bytes = placement.vbar.held_bytes() if placement else 0
    if device.spare_bytes() + held_bytes < wanted:
        device.runtime.empty_cache()
    with lock:
        return device.spare_bytes() + held_bytes + model.activity.demote_idle_others() >= wanted


def streams(model: Model) -> bool:
    placement = model.placement
    return model.experts.is_short() or bool(placement and placement.streams())


def make_way_for(model: Model, changing: Sequence[Segment]) -> None:
    """Before a change of form, and after it, since another thread may have placed it again."""
    model_bytes = sum(segment.size for segment in model.segments.in_order())
    if sum(segment.size for segment in changing) > MOST_KEPT_IN_PLACE * model_bytes:
        model.placer.unplace()
