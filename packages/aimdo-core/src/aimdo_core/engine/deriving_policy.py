"""Decides in what form a model's derived weights are held. No result depends on it.

A result that is wider than its stored bytes stays on the device only while the whole model fits so.
One that is narrower always does, and if it streams, RAM keeps it while there is room.
"""

from contextlib import suppress

import torch

from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.progress import Progress
from aimdo_core.memory.huge_pages import bytes_in_huge_pages
from aimdo_core.sources.derived import Derived, KeptResult
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .forms import Patience, fits_unpacked, make_way_for, streams
from .model import DerivingPolicy, Model
from .segment import Segment

# Keeping a result costs about what this many passes save. Routed experts wait for only one, since
# their stored bytes would otherwise be copied first.
PASSES_BEFORE_KEEPING = 3


def _derived(model: Model) -> list[tuple[Segment, Derived]]:
    segments = model.segments.in_order()
    return [(each, each.source) for each in segments if isinstance(each.source, Derived)]


class SmallerWhileShort(DerivingPolicy):
    def __init__(self) -> None:
        self._patience, self._short_passes = Patience(), 0
        self._has_new = self._any_narrow = True
        self._any_widened = self._has_narrowed = self._has_given_addresses = False

    @classmethod
    def note_new(cls, model: Model, segment: Segment) -> None:
        if isinstance(segment.source.original, Derived):
            policy = model.deriving = model.deriving if isinstance(model.deriving, cls) else cls()
            policy._has_new = policy._any_narrow = True
            policy._short_passes = 0

    def make_addressable(self, model: Model) -> None:
        if self._any_narrow:
            with model.lock:
                self._hold(model, wide=True)
        self._patience.start_again()
        self._has_given_addresses = True

    def before_pass(self, model: Model) -> None:
        if not model.device.is_capturing():
            model.when_free(lambda: self._choose_forms(model))

    def before_capture(self, model: Model) -> None:
        """Those that a graph could not derive have their results kept, unless they are resident."""
        resident = model.dense.resident_segments()
        wanted = [
            (segment, source)
            for segment, source in _derived(model)
            if not (source.can_be_captured or (source.unpacks_into_home and segment in resident))
            if segment.work or segment.is_embedding
        ]
        self._keep(model, wanted)

    def _choose_forms(self, model: Model) -> None:
        is_new, self._has_new = self._has_new, False
        if is_new:
            self._any_narrow = not all(source.unpacks_into_home for _, source in _derived(model))
        if is_new and self._any_narrow and fits_unpacked(model):
            self._hold(model, wide=True)
        elif not streams(model):
            self._short_passes = 0
            self._widen_if_room_lasts(model)
        elif self._any_widened:
            held_bytes = model.held_bytes()
            if not self._has_given_addresses or self._patience.has_run_out(held_bytes):
                self._hold(model, wide=False)
        else:
            self._patience.start_again()
            self._short_passes += 1
            if self._short_passes % PASSES_BEFORE_KEEPING == bool(model.experts.pool):
                self._keep_narrower(model)

    def _widen_if_room_lasts(self, model: Model) -> None:
        pools = model.pools() if self._any_narrow else []
        saved_bytes = sum(pool.saved_bytes for pool in pools)
        if not 0 < saved_bytes <= model.device.spare_bytes():
            self._patience.start_again()
        elif not self._has_narrowed or self._patience.has_run_out(saved_bytes):
            self._hold(model, wide=True)

    def _hold(self, model: Model, *, wide: bool) -> None:
        wider = [pair for pair in _derived(model) if pair[1].size > pair[1].stored_bytes]
        changing = {
            segment: source for segment, source in wider if source.unpacks_into_home != wide
        }
        make_way_for(model, list(changing))
        for segment, source in changing.items():
            model.change_source(segment, source.resident_as(result=wide))
        make_way_for(model, list(changing))
        self._any_narrow, self._any_widened = bool(wider) and not wide, bool(wider) and wide
        self._has_narrowed |= not wide

    def _keep_narrower(self, model: Model) -> None:
        """The results that stream, and would send fewer bytes."""
        resident = model.dense.resident_segments()
        wanted = [
            (segment, source)
            for segment, source in _derived(model)
            if source.size < source.stored_bytes and not (source.takes_ram or segment.is_embedding)
            if (segment.work or segment.cached) and segment not in resident
        ]
        self._keep(model, wanted)

    def _keep(self, model: Model, wanted: list[tuple[Segment, Derived]]) -> None:
        """All or none. Where RAM is that short, it is left to the system's cache."""
        device, size = model.device, sum(each.size for each, _ in wanted)
        kept = (each for each in model.segments.in_order() if isinstance(each.source, KeptResult))
        # Only page-locked RAM is quicker than the file, whose own lock each result replaces.
        may_lock = size + sum(each.size for each in kept) <= device.limits.pinned_limit
        if not (wanted and may_lock and device.has_ram_for(size)):
            return
        with (
            suppress(torch.OutOfMemoryError, ExhaustedError),
            Progress("keeping derived weights", size) as progress,
        ):
            for segment, source in wanted:
                host = in_plain_mode(bytes_in_huge_pages)(device.library, source.size)
                source.read_by_the_device(host)
                model.count_bypass(source.stored_bytes)
                model.change_source(segment, KeptResult(source, host))
                progress.advance(source.size)
        device.workspaces.drop()
        device.runtime.empty_cache()
