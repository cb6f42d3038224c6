"""Which of a device's models are idle, and so give their memory to one that runs."""

from __future__ import annotations

import functools
import time
import weakref
from collections import deque
from collections.abc import Iterator

from aimdo_core.device.device import Device

from .store import Pool, Store

# Another model is idle once it has sat out this many of our passes, or one after a run of its own,
IDLE_PASSES = 2
# or has rested for this long, and several times as long as it last rested.
IDLE_SECONDS = 2.0
IDLE_RESTS = 4
# With more models than this, not every pass looks at them all.
MODELS_PER_PASS = 16
# It puts passes in order, and on Windows the monotonic clock ticks only 64 times a second.
_now = time.perf_counter


Stores = weakref.WeakKeyDictionary[Store, "Activity"]


def _pools(stores: Stores) -> Iterator[tuple[Pool, Activity]]:
    return ((pool, activity) for store, activity in stores.items() if (pool := store.pool))


class _Ranking:
    def __init__(self) -> None:
        self.stores: Stores = weakref.WeakKeyDictionary()  # whose segments every pass reads
        self.caches: Stores = weakref.WeakKeyDictionary()  # which give way to all of those
        self._passes_unranked, self._ranked_at = 0, 0.0

    def is_due(self) -> bool:
        self._passes_unranked += 1
        if (
            self._passes_unranked * MODELS_PER_PASS < len(self.stores)
            and _now() - self._ranked_at < IDLE_SECONDS
        ):
            return False
        self._passes_unranked, self._ranked_at = 0, _now()
        return True


@functools.cache
def _ranking_on(device: Device) -> _Ranking:
    return _Ranking()


class Activity:
    """When a model has run, as the other models of its device see it. Needs the lock."""

    def __init__(self, device: Device) -> None:
        self.calls: set[int] = set()  # the threads that are in one
        self.starts: deque[float] = deque(maxlen=IDLE_PASSES + 1)
        self.active_at = _now()
        self.last_rest = 0.0
        self.is_resting = False  # its program has said so
        self._ranking = _ranking_on(device)

    def add_store(self, store: Store, *, is_cache: bool) -> None:
        (self._ranking.caches if is_cache else self._ranking.stores)[store] = self

    def begin_pass(self) -> None:
        now = _now()
        self.last_rest, self.active_at = now - self.active_at, now
        self.starts.append(now)
        self.is_resting = False

    def end_pass(self) -> None:
        self.active_at = _now()

    def any_active_other_is_short(self) -> bool:
        others = (pair for pair in _pools(self._ranking.stores) if pair[1] is not self)
        return any(pool.is_short() and not self._finds_idle(other) for pool, other in others)

    def demote_caches(self) -> int:
        """Every model's. Returns the bytes that they hold, but for those of idle models, which the
        next function counts."""
        held_bytes = 0
        for pool, owner in _pools(self._ranking.caches):
            pool.vbar.deprioritize()
            held_bytes += (
                pool.vbar.held_bytes() if owner is self or not self._finds_idle(owner) else 0
            )
        return held_bytes

    def demote_idle_others(self) -> int:
        """Returns the bytes that they hold, which this model's faults can then take."""
        held_bytes, ranking = 0, self._ranking
        for stores in (ranking.stores, ranking.caches) if ranking.is_due() else ():
            for pool, owner in sorted(_pools(stores), key=lambda pair: -pair[1].active_at):
                if owner is not self and self._finds_idle(owner):
                    pool.vbar.deprioritize()
                    held_bytes += pool.vbar.held_bytes()
        return held_bytes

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
