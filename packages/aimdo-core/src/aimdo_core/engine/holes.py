"""The offsets of a VBAR that no weight has as its home."""

from bisect import bisect
from collections.abc import Iterable

from aimdo_core.base.sizes import round_up

from .layout import ALIGNMENT, first_start


def home_at(offset: int, size: int) -> range:
    return range(offset, offset + round_up(size, ALIGNMENT))


class Holes:
    """In order, and never adjacent. The last one runs to the end, and may be empty."""

    def __init__(self, homes: Iterable[range], capacity: int, page_bytes: int, apart: bool) -> None:
        self._page_bytes, self._apart = page_bytes, apart
        self._holes: list[range] = []
        end = 0
        for home in sorted(homes, key=_start):
            if end < home.start:
                self._holes.append(range(end, home.start))
            end = home.stop
        self._holes.append(range(end, capacity))

    @property
    def end_of_homes(self) -> int:
        return self._holes[-1].start

    def find(self, size: int, wanted: int | None = None, *, last: bool = False) -> int | None:
        """The `wanted` offset if it will do; else the tightest hole, unless it is to go `last`."""
        if wanted is not None:
            hole = self._holes[self._index_at(wanted)]
            if wanted in hole and self._fit(range(wanted, hole.stop), size) == wanted:
                return wanted
        inner = [] if last else [hole for hole in self._holes[:-1] if len(hole) >= size]
        fits = (self._fit(hole, size) for hole in (*sorted(inner, key=len), self._holes[-1]))
        return next((offset for offset in fits if offset is not None), None)

    def take(self, home: range) -> None:
        index = self._index_at(home.start)
        hole, is_last = self._holes[index], index == len(self._holes) - 1
        before, after = range(hole.start, home.start), range(home.stop, hole.stop)
        self._holes[index : index + 1] = [before] * bool(before) + [after] * bool(after or is_last)

    def give_back(self, home: range) -> None:
        low = high = self._index_at(home.start) + 1
        if low and self._holes[low - 1].stop == home.start:
            low -= 1
            home = range(self._holes[low].start, home.stop)
        if self._holes[high].start == home.stop:
            home = range(home.start, self._holes[high].stop)
            high += 1
        self._holes[low:high] = [home]

    def _index_at(self, offset: int) -> int:
        return bisect(self._holes, offset, key=_start) - 1

    def _fit(self, hole: range, size: int) -> int | None:
        offset = first_start(hole.start, size, self._page_bytes, self._apart)
        return offset if home_at(offset, size).stop <= hole.stop else None


def _start(span: range) -> int:
    return span.start
