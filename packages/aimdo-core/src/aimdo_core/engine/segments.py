"""Which segments a model has, in what order it uses them, and how much work each does."""

import itertools
import weakref

from aimdo_core.device import sizing
from aimdo_core.device.client import Client
from aimdo_core.device.device import lock

from .segment import Segment


class Roster(Client):
    """The first layer of a model. Guarded by the devices' lock."""

    def __init__(self) -> None:
        self.learning = True  # this pass measures each segment's work
        self._segments: weakref.WeakKeyDictionary[Segment, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._ranks = itertools.count()
        self._unmeasured = False  # some have come since the learning began

    def segments(self) -> list[Segment]:
        """Those seen in use first, in that order; then the rest as they were added."""
        with lock:
            return [each for each, _ in sorted(self._segments.items(), key=lambda item: item[1])]

    def segment_count(self) -> int:
        return len(self._segments)

    def housed_segments(self) -> list[Segment]:
        """Those that belong in a placement."""
        return [segment for segment in self.segments() if not segment.cached]

    def whole_segments(self) -> list[Segment]:
        """Those that have to be on the device whole."""
        return [segment for segment in self.segments() if not segment.is_embedding]

    def sizes_to_hold(self) -> dict[str, int]:
        return {segment.name: segment.size for segment in self.whole_segments()}

    def demand(self) -> sizing.Demand:
        streamed = [each for each in self.whole_segments() if not each.cached]
        return sizing.demand_of([each.stored_bytes for each in streamed])

    def note_work(self, segment: Segment, rows: int) -> None:
        """Records a use in which it is applied to that many vectors."""
        if not segment.work:
            with lock:
                if segment.offloaded:
                    self._segments[segment] = (0, next(self._ranks))
        segment.work += segment.work_for(rows)

    def _enrol(self, segment: Segment) -> None:
        self._unmeasured = True
        self._segments[segment] = (1, next(self._ranks))

    def _learn_again(self) -> None:
        self.learning = True
        for segment in self._segments:
            segment.work = 0.0
        self._unmeasured = False

    def _finish_learning(self) -> None:
        self.learning = self.learning and not any(segment.work for segment in self._segments)
