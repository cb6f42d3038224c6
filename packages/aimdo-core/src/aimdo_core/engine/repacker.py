"""Packs a model's weights, and stores them raw again. The policies that say when build on it."""

import weakref
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

import torch

from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import MIB
from aimdo_core.device import sizing
from aimdo_core.packing.format import BLOCK_BYTES, MAX_RAW_BYTES
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.packing.packer import MOST_PACKED_SHARE, pack_all
from aimdo_core.packing.unpacking import unpacker_for
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .forms import Patience, make_way_for
from .model import Model, PackingPolicy
from .oversize import exceeds_limit
from .segment import Segment

# Unpacking a weight costs the host what moving a megabyte costs the bus.
MIN_PACKED_BYTES, MODEL_PER_MIN_PACKED = 4 * MIB, 4096


class Repacker(PackingPolicy):
    """Its own methods need the model's lock."""

    def __init__(self, model: Model) -> None:
        self._model: Model = weakref.proxy(model)
        self._any_packed, self._patience = bool(self._packed()), Patience()
        self._stacks = weakref.WeakSet[Segment]()  # that were packed in one piece

    def note_edit(self) -> None:
        """Weights that keep being written to are not worth packing again each time."""
        self._patience.start_again()

    def note_stack(self, segment: Segment) -> None:
        self._stacks.add(segment)

    def make_addressable(self) -> None:
        """A packed weight has no address of its own. All are stored raw at once, because doing so
        ends the leases behind earlier pointers."""
        self.note_edit()
        if self._any_packed:
            with self._model.lock:
                self.store_all_raw()

    def before_pass(self) -> None:
        if not self._model.device.is_capturing():
            self._model.when_free(self._before_pass)

    def _before_pass(self) -> None:
        while self._stacks:
            self._store_raw([self._stacks.pop()])
            self.note_edit()
        self._choose_form()

    def _choose_form(self) -> None:
        pass

    # ---- Storing raw ----

    def _packed(self) -> list[Segment]:
        segments = self._model.segments.in_order()
        return [each for each in segments if isinstance(each.source, PackedSource)]

    def _would_fit_raw(self) -> bool:
        """And has for long enough. For each pass in which nothing streams."""
        pools = self._model.pools()
        saved_bytes = sum(pool.saved_bytes for pool in pools)
        # First, since that is much quicker to ask than the driver.
        may_fit = self._any_packed and not any(pool.is_short() for pool in pools)
        if may_fit and 0 < saved_bytes <= self._model.device.spare_bytes():
            return self._patience.has_run_out(sum(p.stored_bytes for p in pools) + saved_bytes)
        self._patience.start_again()
        return False

    def store_all_raw(self) -> None:
        model, segments = self._model, self._packed()
        make_way_for(model, segments)
        self._store_raw(segments)
        self._any_packed = False
        self.note_edit()
        make_way_for(model, segments)
        model.device.runtime.empty_cache()

    def _store_raw(self, segments: Sequence[Segment]) -> None:
        with Progress("unpacking weights", sum(each.size for each in segments)) as progress:
            for segment in segments:
                if isinstance(segment.source, PackedSource):
                    self._model.change_source(segment, segment.source.raw())
                progress.advance(segment.size)

    # ---- Packing ----

    def _candidates(self) -> list[Segment]:
        model = self._model
        segments = model.segments.whole()
        sizes = [segment.size for segment in segments]
        # Unpacked, an outsize weight would take more room than packing it saves.
        most = min(sizing.largest_ordinary(sizes), MAX_RAW_BYTES - 1)
        least = min(MIN_PACKED_BYTES, sum(sizes) // MODEL_PER_MIN_PACKED)
        # There, packing what is in a file would make a second copy in the same RAM.
        integrated = model.device.traits().integrated
        return [
            segment
            for segment in segments
            if segment.packable
            and not exceeds_limit(segment, model.device)
            and least <= segment.size <= min(most, segment.stored_bytes)
            and not (segment.slices and segment.size % (segment.slices * BLOCK_BYTES))
            and id(segment) not in model.exported
            and (segment.source.takes_ram or not integrated)
        ]

    def _with_room_in_ram(self, segments: Sequence[Segment]) -> list[Segment]:
        """One that is in RAM only shrinks. The others are worth more than any locked file."""
        device = self._model.device
        sizes = [0 if _is_in_ram(each) else int(MOST_PACKED_SHARE * each.size) for each in segments]
        device.replan(self._model.demand)  # for staging, which comes first
        device.unlock_weights(sum(sizes) - device.ram_for_copies())
        room = max(0, device.ram_for_copies())
        totals = zip(segments, sizes, accumulate(sizes), strict=True)
        return [segment for segment, size, total in totals if not size or total <= room]

    @in_plain_mode
    def _pack(self, segments: Sequence[Segment], *, is_a_part: bool = False) -> bool:
        """False if RAM or VRAM ran out. A part may take as much to work in as the whole would."""
        model = self._model
        waiting = deque((segment, segment.source.version()) for segment in segments)

        def install(packed: PackedSource | None) -> None:
            segment, version = waiting.popleft()
            model.count_bypass(segment.size)
            if segment.source.version() == version:  # or another thread has written to it
                segment.packable = bool(packed)
                if packed:
                    model.change_source(segment, packed)

        try:
            if unpack := unpacker_for(model.device):
                self._any_packed = True
                sources = deque((each.source, each.slices or 1) for each in segments)
                whole = model.segments.whole() if is_a_part else segments
                pack_all(sources, sum(each.size for each in whole), model.device, unpack, install)
        except (torch.OutOfMemoryError, ExhaustedError):
            return False
        return True


def _is_in_ram(segment: Segment) -> bool:
    return segment.source.takes_ram or bool(segment.cached and segment.cached.locked)
