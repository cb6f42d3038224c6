"""The caches that a captured graph uses. Its kernels find the slots at each launch, so a cache may
shrink and grow under it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aimdo_core.base.errors import CaptureError

from .cache import Cache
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

    @contextmanager
    def pinned(self, stream: int) -> Iterator[bool]:
        """For a launch. Gives False if something that it reads is gone."""
        caches, mappings = [each() for each in self._streams], [each() for each in self._mappings]
        if not all(each and each.in_service for each in (*caches, *mappings)):
            yield False
            return
        with ExitStack() as stack:
            for cache in filter(None, caches):
                stack.enter_context(cache.lock)
                stack.callback(cache.unpin)
                cache.pin(stream)
            yield True
