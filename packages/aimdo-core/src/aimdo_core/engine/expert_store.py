"""The store for stacks of experts, which it holds by the slice, in a cache.

A weight is routed here when an operator takes some of its slices while the model does not fit. It
goes back once all fits again, or once every pass reads nearly all of it.
"""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from aimdo_core.backend.native import Access
from aimdo_core.base import background
from aimdo_core.base.errors import warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.device import sizing
from aimdo_core.device.device import lock
from aimdo_core.device.torch_cache import CacheTrimmer
from aimdo_core.device.workspaces import allocating
from aimdo_core.sources.counting import count_if_a_copy
from aimdo_core.sources.source import Source

from .calm import Calm
from .lease import Lease, UnplacedError
from .placer import Placer
from .segment import Segment

if TYPE_CHECKING:  # they need torch
    from aimdo_core.experts.cache import Cache
    from aimdo_core.experts.cached_stack import CachedStack
    from aimdo_core.experts.reference import Kernels

# A change either way uploads what is resident again, so its reason must have lasted this long.
PATIENCE_PASSES = 8
# Some dense models keep a few tables as stacks, which are not worth a cache.
MODEL_PER_STACKS = 8
COPYING_THREADS = 8
# Asking for the misses waits for the device.
PASSES_PER_COUNT = 8
# Shares of a pass that the host waits for the GPU at its end. It always does for the last layers.
# Guessing takes the host about a tenth longer.
LEAST_WAIT, WORTH_GUESSING = 0.1, 0.3


def _can_be_routed(segment: Segment, *, dense: bool) -> bool:
    in_rows = bool(segment.slices) and segment.source.splits_into(segment.slices)
    has_proved_dense = dense and segment.dense_passes >= PATIENCE_PASSES
    return in_rows and not (segment.stays_whole or has_proved_dense)


class ExpertStore:
    def __init__(self, placer: Placer, trimmer: CacheTrimmer) -> None:
        self._placer, self._device, self._trimmer = placer, placer.device, trimmer
        self._cache: weakref.ref[Cache] | None = None
        self._passes_fitting, self._patience = 0, PATIENCE_PASSES
        self._uploaded_bytes = self._passes = 0
        # What the bus has lately taken for a pass, and how much of that the host did not hide.
        self.miss_seconds = self.wait_seconds = 0.0
        self._calm, self._began_at = Calm(placer.device), 0.0
        self._made_a_stack = False  # in the last pass
        self._lacked_ram_bytes = 0  # for a copy that was refused
        # Those that kernels no longer read, but whose sources the driver keeps page-locked.
        self.left_in_driver_memory = weakref.WeakSet[Segment]()

    @property
    def pool(self) -> Cache | None:
        cache = self._cache() if self._cache else None
        return cache if cache and cache.in_service else None

    def is_short(self) -> bool:
        return bool((cache := self.pool) and cache.is_short())

    def _stacks(self) -> list[tuple[Segment, CachedStack]]:
        with lock:
            return [(each, each.cached) for each in self._placer.segments if each.cached]

    def lease(self, segment: Segment, access: Access) -> Lease | None:
        if access is Access.HOME:
            segment.stays_whole = bool(self._placer.activity.calls)
            with lock:
                self.remove(segment)
        if not (cached := segment.cached):
            raise UnplacedError
        if access >= Access.IF_ROOM:
            return None
        return (access is Access.ROWS and cached.in_place()) or cached.fetch_whole()

    def remove(self, segment: Segment) -> None:
        if cached := segment.cached:
            self.count_misses()
            self._unlock(segment, cached)
            self._placer.add(segment)
            segment.cached = None

    def invalidate(self, segment: Segment, begin: int, end: int) -> None:
        if segment.cached:
            segment.cached.invalidate()

    def change_source(self, segment: Segment, source: Source) -> bool:
        """Only for the same stored bytes, on their way out of the driver's memory."""
        cached, old = segment.cached, segment.source
        if not cached or cached.locked or not old.in_driver_memory or source.unpack != old.unpack:
            return False
        cached.invalidate()
        segment.seen_version = source.version()
        segment.source, cached.source = source, source
        return True

    def demand(self) -> sizing.Demand:
        staging_bytes = sizing.staging_for(cache.stored_bytes) if (cache := self.pool) else 0
        return sizing.Demand(least_staging_bytes=staging_bytes)

    def adapt_to_limits(self) -> None:
        for _, cached in self._stacks():
            cached.refused = False
        self._unlock_excess()

    def count_misses(self) -> None:
        """Waits for the device."""
        if (cache := self.pool) and not self._device.is_capturing():
            size = cache.meter.take_uploaded_bytes()
            self._uploaded_bytes += size
            self._device.bypassed_bytes += size

    def after_pass(self) -> None:
        """Without the devices' lock. Now and then, it sees whether the misses set the pace."""
        self._passes += 1
        if self._passes % PASSES_PER_COUNT or not (cache := self.pool) or not cache.is_short():
            return
        if not self._device.is_capturing():
            from aimdo_core.experts import sending

            behind, seconds = sending.seconds_behind(self._device, self._began_at)
            self.time_misses()
            wait_seconds, guesses = min(behind, self.miss_seconds), cache.guesses
            self.wait_seconds = wait_seconds * (wait_seconds > LEAST_WAIT * seconds)
            guesses.pay = wait_seconds > (LEAST_WAIT if guesses.pay else WORTH_GUESSING) * seconds

    def time_misses(self) -> None:
        """Waits for the device."""
        if cache := self.pool:
            from aimdo_core.experts.sending import crossing_seconds

            with lock:
                self.count_misses()
            self.miss_seconds = crossing_seconds(self._device, cache.meter.recent.missed_bytes)

    def figures(self) -> Counter[str]:
        figures = Counter(uploaded_bytes=self._uploaded_bytes)
        if cache := self.pool:
            figures.update(vram_bytes=cache.vbar.held_bytes(), resident_bytes=cache.true_bytes())
            copies = (cached.locked for _, cached in self._stacks())
            figures["pinned_host_bytes"] = sum(each.size for each in copies if each)
        return figures

    def begin_pass(self, input_size: int | None) -> None:
        cache, placement = self.pool, self._placer.placement
        self._began_at = time.perf_counter()
        if not (cache and cache.is_short() and self._calm.is_due(cache.vbar)):
            return
        if self._placer.lacks_room():
            return
        if not (placement and placement.is_short()):  # or its turn comes next
            self._trimmer.before_short_pass(cache.page_bytes, input_size)
        cache.regrow(self._placer.activity.demote_idle_others())

    def end_pass(self) -> None:
        if cache := self.pool:
            cache.prefill.end()
            cache.meter.end_pass()
            # A prompt leaves whole stacks in torch's cache, however few tokens it has.
            if self._made_a_stack and not cache.has_made_a_stack:
                self._trimmer.recheck()
            self._made_a_stack, cache.has_made_a_stack = cache.has_made_a_stack, False

    # ---- Which segments it holds ----

    def holds(self, segment: Segment) -> bool:
        """Not if the building of its cache was cut short."""
        cached = segment.cached
        return bool(cached and cached.binding.cache is self.pool)

    def would_take(self, segment: Segment) -> bool:
        """Quick, for a model that fits."""
        if segment.stays_whole:
            return False
        if segment.cached or self.pool or segment.resident_bytes < segment.size:
            return True
        placement = self._placer.placement
        return not placement or placement.is_short()

    def take(self, segment: Segment, *, dense: bool) -> None:
        """If that pays, and may be done now. Its like in other layers go with it."""
        placer = self._placer
        if not placer.placement and not self.pool:
            placer.place()
        if not (_can_be_routed(segment, dense=dense) and self.would_take(segment)):
            return
        if placer.graphs or self._device.is_capturing() or allocating.in_graph_pool:
            return
        segments = placer.segments.in_order()
        stacks = (each for each in segments if each.slices or each.size == segment.size)
        is_minor = MODEL_PER_STACKS * sum(s.size for s in stacks) < sum(s.size for s in segments)
        if is_minor and not segment.cached:
            segment.stays_whole = True
            return
        from aimdo_core.experts.choosing import kernels_for

        kernels = kernels_for(self._device)
        background.catch_up()  # which unlocks what was routed before
        with lock:
            if self.holds(segment) or not segment.in_model:
                return
            alike = (segment.size, segment.slices)
            routed = [
                each
                for each in placer.segments.in_order()
                if each.cached
                or each is segment
                or ((each.size, each.slices) == alike and _can_be_routed(each, dense=True))
            ]
            if _can_be_routed(segment, dense=dense):  # another thread may have packed it
                self._build_cache(routed, kernels)

    def take_again(self, segments: Sequence[Segment]) -> None:
        """Some that it held until they changed form. Slots fit one form, so all start afresh."""
        if segments:
            from aimdo_core.experts.choosing import kernels_for

            kernels = kernels_for(self._device)
            background.catch_up()  # which unlocks their old forms
            with lock:
                again = {each for each in segments if _can_be_routed(each, dense=False)}
                routed = [s for s in self._placer.segments.in_order() if s.cached or s in again]
                if any(not each.cached for each in routed):
                    self._build_cache(routed, kernels)

    def _build_cache(self, segments: list[Segment], kernels: Kernels) -> None:
        from aimdo_core.experts.cached_stack import CachedStack, bind_to_new_cache

        device, placer, activity = self._device, self._placer, self._placer.activity
        self.count_misses()
        if cache := self.pool:
            cache.close()
        if not cache or any(each.slot for each in segments):
            placer.unplace(keep_pointers=True)  # this pass may have yet to launch a kernel with one
        placer.replan_due = True
        stacks = [each.cached or CachedStack(each.source, each.slices) for each in segments]
        activity.add_store(self, is_cache=True)
        # Or its lasting tensors would be cut from a prompt's free block, and keep all of that.
        device.runtime.empty_cache()
        self._cache = weakref.ref(cache := bind_to_new_cache(stacks, device, kernels))
        for segment, cached in zip(segments, stacks, strict=True):
            segment.cached = cached
        device.replan()
        device.rest_ring()
        device.runtime.empty_cache()
        activity.demote_caches()
        room = device.spare_bytes() + activity.demote_idle_others()
        room -= sum(each.resident_bytes for each in placer.dense_segments())
        cache.open(room + (placer.placement.resident_bytes() if placer.placement else 0))

    def review(self, cache: Cache) -> None:
        """Between passes. Gives back those that are better held whole."""
        fits = not (cache.saved_bytes > 0 or cache.is_short() or self._placer.lacks_room())
        self._passes_fitting = self._passes_fitting + 1 if fits else 0
        patience, may_change = self._patience, not self._placer.graphs
        for segment, cached in (stacks := self._stacks()):
            if cached.read_sparsely or cached.read_densely:
                segment.dense_passes = 0 if cached.read_sparsely else segment.dense_passes + 1
            cached.read_sparsely = cached.read_densely = False
            if may_change and max(self._passes_fitting, segment.dense_passes) >= patience:
                self._patience = 2 * patience
                self.remove(segment)
        if not any(segment.cached for segment, _ in stacks):
            self._passes_fitting = 0
            cache.close()

    # ---- Page-locking ----

    def _unlock(self, segment: Segment, cached: CachedStack) -> None:
        if segment.source.in_driver_memory:
            self.left_in_driver_memory.add(segment)
        cached.unlock()

    def _unlock_excess(self) -> None:
        excess = -self._device.lockable_bytes()
        with lock:
            for segment, cached in reversed(self._stacks()):
                if cached.locked and excess > 0:
                    excess -= cached.locked.size
                    self._unlock(segment, cached)

    def drop_copies(self, wanted_bytes: int) -> int:
        """Of stacks that are in files. Returns their bytes. Needs the lock."""
        given = 0
        for segment, cached in reversed(self._stacks()):
            if cached.locked and not cached.source.takes_ram and given < wanted_bytes:
                given += cached.locked.size
                self._unlock(segment, cached)
        return given

    def page_lock(self, exported: Container[int]) -> None:
        """Slow. Needs the model's lock, and not the devices'. The program may write to memory that
        has been `exported` to it, which must then stay the source."""
        stacks, is_in_a_graph = self._stacks(), bool(self._placer.graphs)
        if self._lacked_ram_bytes and self._device.has_ram_for(self._lacked_ram_bytes):
            for _, cached in stacks:
                cached.refused = False
        for segment, cached in stacks:
            if cached.needs_another_lock(is_in_a_graph=is_in_a_graph):
                with lock:
                    self._unlock(segment, cached)
        unlocked = [
            (segment, cached)
            for segment, cached in stacks
            if not (cached.locked or cached.refused or id(segment) in exported)
        ]
        if unlocked:
            _page_lock_all(unlocked)
            refused = [each.stored_bytes for each, cached in unlocked if cached.refused]
            size = min(refused, default=0)
            self._lacked_ram_bytes = 0 if self._device.has_ram_for(size) else size
        # The driver's limit may have been found, or have fallen.
        if self._device.lockable_bytes() < 0 and not self._placer.graphs:
            background.catch_up()
            self._unlock_excess()


def _page_lock_all(stacks: list[tuple[Segment, CachedStack]]) -> None:
    from aimdo_core.experts.choosing import why_not_locked

    background.catch_up()  # which unlocks earlier copies
    total_bytes = sum(each.stored_bytes for each, _ in stacks)
    with (
        ThreadPoolExecutor(COPYING_THREADS, "aimdo-copying") as workers,
        Progress("page-locking experts", total_bytes) as progress,
    ):
        for segment, cached in stacks:
            _page_lock(segment, cached, workers)
            progress.advance(segment.stored_bytes)
    if refused := next((cached for _, cached in stacks if cached.refused), None):
        warn_once(
            "some routed experts are not page-locked, so their layers wait for the host, and "
            f"cannot be captured in a graph: {why_not_locked(refused.binding.cache.kernels)}"
        )


def _page_lock(segment: Segment, cached: CachedStack, workers: ThreadPoolExecutor) -> None:
    version = segment.source.version()
    locked, source = cached.lock(workers)
    count_if_a_copy(cached.binding.cache.device, source)
    with lock:
        cached.refused = not locked
        if not locked or segment.cached is not cached or cached.source.version() != version:
            return
        if version != segment.seen_version:
            cached.invalidate()
        segment.seen_version = source.version()
        # In one step, or Ctrl-C could leave reads and writes with different copies.
        segment.source, cached.source, cached.locked = source, source, locked
