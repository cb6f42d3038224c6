"""The caches that a captured graph uses. Its kernels find the slots at each launch, so a cache may
shrink and grow under it."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

from aimdo_core.base.errors import CaptureError, CheckpointError

from .cache import Cache, Result
from .locked import Locked


class CapturedCaches:
    def __init__(self) -> None:
        # Weakly, so that a graph that is never dropped keeps no memory.
        self._streams: dict[weakref.ref[Cache], int] = {}
        self._locked: set[weakref.ref[Locked]] = set()

    def note(self, cache: Cache | None, locked: Locked, stream: int) -> None:
        self._locked.add(weakref.ref(locked))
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
        caches = [cache for each in self._streams if (cache := each()) and cache.in_service]
        locked = [held for each in self._locked if (held := each()) and held.may_be_read()]
        if len(caches) < len(self._streams) or len(locked) < len(self._locked):
            return None
        replay = partial(_reading, locked, caches, replay) if locked else replay
        for cache in caches:
            replay = partial(
                cache.while_pinned, stream, partial(_after_guesses, cache, stream, replay)
            )
        return replay


def _after_guesses(cache: Cache, stream: int, replay: Callable[[], Result]) -> Result:
    cache.guesses.arrive(stream, False)
    return replay()


def _reading(
    locked: Sequence[Locked], caches: Sequence[Cache], replay: Callable[[], Result]
) -> Result:
    """A replay cannot be repeated, so one that a file's writer has overtaken is an error."""
    result = replay()
    if late := [each for each in locked if not each.may_be_read(queued=True)]:
        caches[0].device.wait()
        if not all(each.was_read_in_time() for each in late):
            for cache in caches:
                cache.stale.update(cache.entries)
            raise CheckpointError(
                "a file of experts was written to while a graph was reading it, so that call's "
                "results are lost: save to another path, or while the model is not running"
            )
    return result
