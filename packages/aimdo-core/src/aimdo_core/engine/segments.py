"""Which segments a model has, in what order it uses them, and how much work each does."""

import itertools
import weakref
from collections.abc import Iterator

from aimdo_core.device.device import lock

from .segment import Segment


class Segments:
    """Guarded by the devices' lock."""

    def __init__(self) -> None:
        self.learning = True  # this pass measures each segment's work
        self.any_unmeasured = False  # some have come since the learning began
        self._ranks = weakref.WeakKeyDictionary[Segment, tuple[int, int]]()
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._ranks)

    def in_order(self) -> list[Segment]:
        """Those seen in use first, in that order; then the rest as they were added."""
        with lock:
            return [each for each, _ in sorted(self._ranks.items(), key=lambda item: item[1])]

    def whole(self) -> list[Segment]:
        """Those of which more than rows are read."""
        return [segment for segment in self.in_order() if not segment.is_embedding]

    def add(self, segment: Segment) -> None:
        self._ranks[segment] = (1, next(self._serials))
        self.any_unmeasured = segment.in_model = True

    def remove(self, segment: Segment) -> None:
        segment.in_model = False
        self._ranks.pop(segment, None)

    def note_work(self, segment: Segment, rows: int) -> None:
        """Records a use in which it is applied to that many vectors."""
        if not segment.work:
            with lock:
                if segment.in_model:
                    self._ranks[segment] = (0, next(self._serials))
        segment.work += segment.work_for(rows)

    def learn_again(self) -> None:
        self.learning = True
        for segment in self:
            segment.work = 0.0
        self.any_unmeasured = False

    def finish_learning(self) -> None:
        self.learning = self.learning and not any(segment.work for segment in self)
