"""How long a model's passes take, and how much of that they wait for the bus or the disk."""

from collections import deque
from statistics import median
from typing import NamedTuple

from aimdo_core.experts.sending import crossing_seconds

from .model import Model

# The first pass uploads everything, and the second lays it out and page-locks it.
UNTYPICAL_PASSES = 2
RECENT_PASSES = 15
# No stall is timed in a graph. There, uploads set the pace if they keep the bus this busy.
BUSY_BUS = 0.9
LIKE_SIZES = 1.15


class Pace(NamedTuple):
    """Of one pass."""

    seconds: float
    stall_seconds: float  # for weights that are read whole
    miss_seconds: float  # for routed experts
    uploaded_bytes: float
    input_size: float  # or 0, if no call marked it
    room_bytes: float  # what aimdo holds, and what is free

    @property
    def wait_seconds(self) -> float:
        return self.stall_seconds + self.miss_seconds

    def compares_with(self, other: "Pace") -> bool:
        """Whether it had like work to do, and like room to do it in."""
        pairs = ((self.input_size, other.input_size), (self.room_bytes, other.room_bytes))
        return all(not min(pair) or max(pair) <= LIKE_SIZES * min(pair) for pair in pairs)


class Paces:
    """Those since a change."""

    def __init__(self) -> None:
        self.count, self._recent = -UNTYPICAL_PASSES, deque[Pace](maxlen=RECENT_PASSES)
        self.seconds = self.wait_seconds = 0.0  # in all

    def usual(self) -> Pace:
        return Pace(*map(median, zip(*self._recent, strict=True)))

    def note_pass(self, model: Model, *, in_graph: bool) -> bool:
        """The last that has ended. False if it says nothing."""
        placement = model.placement
        if not placement or not (timed := placement.last_pass()).duration_ns:
            return False
        self.count += 1
        if self.count <= 0:
            return False
        seconds, stalled, missed = timed.duration_ns / 1e9, timed.stall_ns / 1e9, 0.0
        if in_graph and timed.uploaded_bytes:
            crossing = crossing_seconds(model.device, timed.uploaded_bytes)
            stalled = crossing if crossing > BUSY_BUS * seconds else stalled
        if (experts := model.experts).pool:
            missed = experts.miss_seconds if in_graph else experts.wait_seconds
        info = model.device.info()
        room = min(info.held_bytes + info.free_bytes, model.device.limits.vram_limit)
        sizes = (timed.uploaded_bytes, model.input_size, room)
        self._recent.append(Pace(seconds, stalled, missed, *sizes))
        # A pass that refills what another model took would wait for packed weights too.
        usual_wait = median(each.wait_seconds for each in self._recent)
        self.seconds += seconds
        self.wait_seconds += min(stalled + missed, usual_wait)
        return True
