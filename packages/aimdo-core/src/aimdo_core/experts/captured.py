"""The caches that a captured graph uses. Its kernels find the slots at each launch, so a cache may
shrink and grow under it."""

import weakref
from collections.abc import Callable
from functools import partial

from aimdo_core.base.errors import CaptureError

from .cache import Cache, Result
from .locked_copy import LockedCopy


class CapturedCaches:
    def __init__(self) -> None:
        # Weakly, so that a graph that is never dropped keeps no memory.
        self._streams: dict[weakref.ref[Cache], int] = {}
        self._copies: set[weakref.ref[LockedCopy]] = set()

    def note(self, cache: Cache | None, locked: LockedCopy, stream: int) -> None:
        self._copies.add(weakref.ref(locked))
        if cache and self._streams.setdefault(weakref.ref(cache), stream) != stream:
            raise CaptureError(
                "a graph cannot read one model's routed experts on two streams: use one"
            )

    def end(self) -> None:
        """Before the capture does, since it must have joined every stream that it has used."""
        for reference, stream in self._streams.items():
            if cache := reference():
                cache.guesses.arrive(stream, True)

    def ready(self, replay: Callable[[], Result], stream: int) -> Callable[[], Result] | None:
        """The replay with its caches pinned, or None if something that it reads is gone."""
        caches, copies = [each() for each in self._streams], [each() for each in self._copies]
        if not all(each and each.in_service for each in (*caches, *copies)):
            return None
        replay = partial(_holding, copies, replay) if copies else replay
        for cache in filter(None, caches):
            replay = partial(
                cache.while_pinned, stream, partial(_after_guesses, cache, stream, replay)
            )
        return replay


def _after_guesses(cache: Cache, stream: int, replay: Callable[[], Result]) -> Result:
    cache.guesses.arrive(stream, False)
    return replay()


def _holding(kept: object, replay: Callable[[], Result]) -> Result:
    return replay()
