"""Decides which of a model's weights are held by the slice, in its cache and not its placement.

It goes by how they are read. A weight is routed when an operator takes some of its slices while the
model does not fit, and goes back once all fits again, or once every pass reads nearly all of it.
"""

from __future__ import annotations

from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from aimdo_core.base import background
from aimdo_core.base.errors import warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.device import sizing
from aimdo_core.device.client import Holdings
from aimdo_core.device.device import Device, lock
from aimdo_core.device.workspaces import allocating
from aimdo_core.sources.source import Source

from .relayout import Rearranging
from .segment import Segment

if TYPE_CHECKING:
    from aimdo_core.experts.cache import Cache
    from aimdo_core.experts.cached_stack import CachedStack
    from aimdo_core.experts.reference import Kernels

# A change either way uploads what is resident again, so its reason must have lasted this long.
PATIENCE_PASSES = 8
# Some dense models keep a few tables as stacks, which are not worth a cache.
MODEL_PER_STACKS = 8
COPYING_THREADS = 8


def _can_be_routed(segment: Segment, *, dense: bool) -> bool:
    in_rows = segment.source.rows in (None, segment.slices)
    has_proved_dense = dense and segment.dense_passes >= PATIENCE_PASSES
    return bool(segment.slices) and in_rows and not (segment.stays_whole or has_proved_dense)


class Routing(Rearranging):
    """The fourth layer of a model."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._passes_fitting, self._patience = 0, PATIENCE_PASSES

    @property
    def cache(self) -> Cache | None:
        return self.activity.cache

    def _routed(self) -> list[tuple[Segment, CachedStack]]:
        with lock:
            return [(each, each.cached) for each in self._segments if each.cached]

    # ---- As a device's client ----

    def demand(self) -> sizing.Demand:
        demand, cache = super().demand(), self.cache
        staging = sizing.staging_for(cache.stored_bytes) if cache else 0
        return demand._replace(least_staging_bytes=staging)

    def holdings(self) -> Holdings:
        held, cache = super().holdings(), self.cache
        return held._replace(
            resident_bytes=held.resident_bytes + (cache.true_bytes() if cache else 0)
        )

    def adapt_to_limits(self) -> None:
        super().adapt_to_limits()
        device = self.device
        excess = device.transfers().pinned_host_bytes + device.plan.staging_bytes
        excess -= device.limits.pinned_limit
        for _, route in self._routed():
            route.refused = False
            if route.locked and excess > 0:
                excess -= route.locked.size
                route.unmap()

    # ---- Figures ----

    def count_misses(self) -> None:
        """Waits for the device."""
        with lock:
            if (cache := self.cache) and not self.device.is_capturing():
                self.count_bypass(cache.meter.take_uploaded_bytes())

    def mapped_bytes(self) -> int:
        return sum(route.locked.size for _, route in self._routed() if route.locked)

    # ---- Changes ----

    def is_routed(self, segment: Segment) -> bool:
        """Not if the building of its cache was cut short."""
        route = segment.cached
        return bool(route and route.binding.cache is self.cache)

    def would_route(self, segment: Segment) -> bool:
        """Quick, for a model that fits."""
        if segment.stays_whole:
            return False
        if segment.cached or self.cache or segment.source.unpack:
            return True
        placement = self.placement
        return not placement or placement.is_short()

    def route(self, segment: Segment, *, dense: bool) -> None:
        """If that pays, and may be done now. Its like in other layers go with it."""
        if not self.placement and not self.cache:
            self.place()
        if not (_can_be_routed(segment, dense=dense) and self.would_route(segment)):
            return
        if self.graphs or self.device.is_capturing() or allocating.in_graph_pool:
            return
        segments = self.segments()
        stacks = (each for each in segments if each.slices or each.size == segment.size)
        is_minor = MODEL_PER_STACKS * sum(s.size for s in stacks) < sum(s.size for s in segments)
        if is_minor and not segment.cached:
            segment.stays_whole = True
            return
        from aimdo_core.experts.choosing import kernels_for  # needs torch

        kernels = kernels_for(self.device)
        background.catch_up()  # which unlocks what was routed before
        with lock:
            if self.is_routed(segment) or not segment.offloaded:
                return
            alike = (segment.size, segment.slices)
            routed = [
                each
                for each in self.segments()
                if each.cached
                or each is segment
                or ((each.size, each.slices) == alike and _can_be_routed(each, dense=True))
            ]
            if _can_be_routed(segment, dense=dense):  # another thread may have packed it
                self._build_cache(routed, kernels)

    def _build_cache(self, segments: list[Segment], kernels: Kernels) -> None:
        from aimdo_core.experts.cached_stack import CachedStack, bind_to_new_cache  # needs torch

        device, activity = self.device, self.activity
        self.count_misses()
        if cache := self.cache:
            cache.close()
        self.unplace(keep_pointers=True)  # which this pass may have yet to launch a kernel with
        self._replan_due = True
        routes = [each.cached or CachedStack(each.source, each.slices) for each in segments]
        activity.cache = cache = bind_to_new_cache(routes, device, kernels)
        for segment, route in zip(segments, routes, strict=True):
            segment.cached = route
        device.replan()
        device.rest_ring()
        device.runtime.empty_cache()
        activity.demote_caches()
        room = device.spare_bytes() + activity.demote_idle_others()
        cache.open(room - sum(each.stored_bytes for each in self.housed_segments()))

    def unroute(self, segment: Segment) -> None:
        with lock:
            if segment.cached:
                self.count_misses()
                segment.cached.unmap()
                self._replan_due = True
                if segment.offloaded:
                    self._homeless[segment] = None
                segment.cached = None

    def remove(self, segment: Segment) -> None:
        self.unroute(segment)
        super().remove(segment)

    def change_form(self, segment: Segment, source: Source) -> None:
        with lock:
            self.unroute(segment)
            super().change_form(segment, source)

    def invalidate(self, segment: Segment, begin: int = 0, end: int | None = None) -> None:
        with lock:
            if segment.cached:
                segment.cached.invalidate()
            super().invalidate(segment, begin, end)

    # ---- Between passes ----

    def _map_routes(self, exported: Container[int]) -> None:
        """Slow. Needs the model's lock, and not the devices'. The program may write to memory that
        it has been `exported`, which must then stay the source."""
        unmapped = [
            (segment, route)
            for segment, route in self._routed()
            if not (route.locked or route.refused or id(segment) in exported)
        ]
        if not unmapped:
            return
        background.catch_up()  # which unlocks earlier mappings
        total_bytes, refused_bytes = sum(each.stored_bytes for each, _ in unmapped), 0
        with (
            ThreadPoolExecutor(COPYING_THREADS, "aimdo-copying") as workers,
            Progress("page-locking experts", total_bytes) as progress,
        ):
            for segment, route in unmapped:
                self._map(segment, route, workers)
                refused_bytes += route.refused * segment.stored_bytes
                progress.advance(segment.stored_bytes)
        if refused_bytes:
            warn_once(
                "some routed experts are not page-locked, so their layers wait for the host, and "
                "cannot be captured in a graph: raise aimdo.configure(pinned_limit=...) if there "
                "is RAM for them"
            )

    def _map(self, segment: Segment, route: CachedStack, workers: ThreadPoolExecutor) -> None:
        version = segment.source.version()
        locked, source = route.map(workers)
        with lock:
            route.refused = not locked
            if not locked or segment.cached is not route or route.source.version() != version:
                return
            self.notice_writes(segment)
            segment.seen_version = source.version()
            # In one step, or Ctrl-C could leave reads and writes with different copies.
            segment.source, route.source, route.locked = source, source, locked

    def _review_routes(self, cache: Cache) -> None:
        """Needs the devices' lock."""
        fits = not (cache.saved_bytes or cache.is_short() or self.lacks_room())
        self._passes_fitting = self._passes_fitting + 1 if fits else 0
        patience = self._patience
        for segment, route in self._routed():
            if route.read_sparsely or route.read_densely:
                segment.dense_passes = 0 if route.read_sparsely else segment.dense_passes + 1
            route.read_sparsely = route.read_densely = False
            if max(self._passes_fitting, segment.dense_passes) >= patience and not self.graphs:
                self._patience = 2 * patience
                self.unroute(segment)
        if not self._routed():
            self._passes_fitting = 0
            cache.close()

    def lacks_room(self) -> bool:
        return bool(self.placement and self.placement.residency().lacking_bytes)
