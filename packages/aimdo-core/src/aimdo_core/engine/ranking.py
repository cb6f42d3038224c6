"""Which of a device's models are idle, and so give their memory to one that runs."""

from __future__ import annotations

import functools
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aimdo_core.device.device import Device

from .placement import Placement

if TYPE_CHECKING:
    from aimdo_core.experts.cache import Cache

# Another model is idle once it has sat out this many of our passes, or one after a run of its own,
IDLE_PASSES = 2
# or has rested for this long, and several times as long as it last rested.
IDLE_SECONDS = 2.0
IDLE_RESTS = 4
# With more models than this, not every pass looks at them all.
MODELS_PER_PASS = 16
# It puts passes in order, and on Windows the monotonic clock ticks only 64 times a second.
_now = time.perf_counter


class _Ranking:
    def __init__(self) -> None:
        self.activities: weakref.WeakSet[Activity] = weakref.WeakSet()
        self.with_caches: weakref.WeakSet[Activity] = weakref.WeakSet()
        self._passes_unranked, self._ranked_at = 0, 0.0

    def is_due(self) -> bool:
        self._passes_unranked += 1
        if (
            self._passes_unranked * MODELS_PER_PASS < len(self.activities)
            and _now() - self._ranked_at < IDLE_SECONDS
        ):
            return False
        self._passes_unranked, self._ranked_at = 0, _now()
        return True


@functools.cache
def _ranking_on(device: Device) -> _Ranking:
    return _Ranking()


class Activity:
    """What the other models of a device may know of one. Needs the lock."""

    def __init__(self, device: Device) -> None:
        self.calls: set[int] = set()  # the threads that are in one
        self.placement: Placement | None = None
        self._cache: weakref.ref[Cache] | None = None
        self.starts: deque[float] = deque(maxlen=IDLE_PASSES + 1)
        self.active_at = _now()
        self.last_rest = 0.0
        self.is_resting = False  # its program has said so
        self._ranking = _ranking_on(device)
        self._ranking.activities.add(self)

    @property
    def cache(self) -> Cache | None:
        cache = self._cache() if self._cache else None
        return cache if cache and cache.in_service else None

    @cache.setter
    def cache(self, cache: Cache) -> None:
        self._cache = weakref.ref(cache)
        self._ranking.with_caches.add(self)

    def begin_pass(self) -> None:
        now = _now()
        self.last_rest, self.active_at = now - self.active_at, now
        self.starts.append(now)
        self.is_resting = False

    def end_pass(self) -> None:
        self.active_at = _now()

    def any_active_other_is_short(self) -> bool:
        return any(
            theirs.is_short() and not self._finds_idle(other) for other, theirs in self._others()
        )

    def demote_caches(self) -> int:
        """Every model's, since weights that each pass reads whole come before any expert. Returns
        the bytes that they hold, but for those of idle models, which the next function counts."""
        held_bytes = 0
        for each in self._ranking.with_caches:
            if cache := each.cache:
                cache.vbar.deprioritize()
                held_bytes += (
                    cache.held_bytes() if each is self or not self._finds_idle(each) else 0
                )
        return held_bytes

    def demote_idle_others(self) -> int:
        """Returns the bytes that they hold, which this model's faults can then take."""
        if not self._ranking.is_due():
            return 0
        held_bytes = 0
        for other, placement in sorted(self._others(), key=lambda pair: -pair[0].active_at):
            if self._finds_idle(other):
                placement.vbar.deprioritize()
                held_bytes += placement.residency().resident_bytes
        for other in self._ranking.with_caches:
            if other is not self and (cache := other.cache) and self._finds_idle(other):
                cache.vbar.deprioritize()
                held_bytes += cache.held_bytes()
        return held_bytes

    def _others(self) -> Iterator[tuple[Activity, Placement]]:
        everyone = self._ranking.activities
        return ((each, each.placement) for each in everyone if each is not self and each.placement)

    def _finds_idle(self, other: Activity) -> bool:
        if other.calls:
            return False
        if other.is_resting:
            return True
        sat_out = sum(start > other.active_at for start in self.starts) - 1
        if sat_out >= IDLE_PASSES or (sat_out > 0 and not self._takes_turns_with(other)):
            return True
        rested = _now() - other.active_at
        return rested > max(IDLE_SECONDS, IDLE_RESTS * other.last_rest)

    def _takes_turns_with(self, other: Activity) -> bool:
        """As opposed to taking over from it, as the second of two transformers does."""
        if self.starts[0] > other.active_at:
            return False
        return len(other.starts) <= IDLE_PASSES or other.starts[0] < self.starts[0]
