"""The caches that a captured graph uses. Its kernels find the slots at each launch, so a cache may
shrink and grow under it."""

import weakref
from collections.abc import Callable
from functools import partial

from aimdo_core.base.errors import CaptureError

from .cache import Cache, Result
from .mapping import HostMapping


class CapturedRoutes:
    def __init__(self) -> None:
        # Weakly, so that a graph that is never dropped keeps no memory.
        self._streams: dict[weakref.ref[Cache], int] = {}
        self._mappings: set[weakref.ref[HostMapping]] = set()

    def note(self, cache: Cache | None, mapping: HostMapping, stream: int) -> None:
        self._mappings.add(weakref.ref(mapping))
        if cache and self._streams.setdefault(weakref.ref(cache), stream) != stream:
            raise CaptureError(
                "a graph cannot read one model's routed experts on two streams: use one"
            )

    def ready(self, replay: Callable[[], Result], stream: int) -> Callable[[], Result] | None:
        """The replay with its caches pinned, or None if something that it reads is gone."""
        caches, mappings = [each() for each in self._streams], [each() for each in self._mappings]
        if not all(each and each.in_service for each in (*caches, *mappings)):
            return None
        replay = partial(_holding, mappings, replay) if mappings else replay
        for cache in filter(None, caches):
            replay = partial(cache.while_pinned, stream, replay)
        return replay


def _holding(kept: object, replay: Callable[[], Result]) -> Result:
    return replay()
