"""Decides when a model's weights are held packed: only while they would not fit as they are."""

import weakref
from collections import deque
from itertools import accumulate

import torch

from aimdo_core.base.errors import ExhaustedError, warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import MIB
from aimdo_core.device import sizing
from aimdo_core.device.device import lock
from aimdo_core.packing.format import BLOCK_BYTES, MAX_RAW_BYTES
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.packing.packer import MOST_PACKED_SHARE, pack_all
from aimdo_core.packing.unpacking import unpacker_for
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .forms import Patience, fits_unpacked, make_way_for, streams
from .model import Model, PackingPolicy
from .oversize import exceeds_limit
from .segment import Segment

# Unpacking a weight costs the host what moving a megabyte costs the bus.
MIN_PACKED_BYTES, MODEL_PER_MIN_PACKED = 4 * MIB, 4096
TOO_LITTLE_ROOM = (
    "there is too little RAM or VRAM to pack all the weights, so some stay as they are"
)


class PackWhileShort(PackingPolicy):
    def __init__(self, model: Model) -> None:
        self._model: Model = weakref.proxy(model)
        self._may_pack_more, self._any_packed = True, False
        self._patience = Patience()
        self._stacks = weakref.WeakSet[Segment]()  # that were packed in one piece

    @classmethod
    def allow(cls, model: Model) -> None:
        """Packs it at once, if it does not fit."""
        policy = model.packing = model.packing if isinstance(model.packing, cls) else cls(model)
        with model.lock:
            policy.note_edit()
            policy.before_first_pass()

    def note_edit(self) -> None:
        """Weights that keep being written to are not worth packing again each time."""
        self._patience.start_again()
        self._may_pack_more = True

    def note_stack(self, segment: Segment) -> None:
        self._stacks.add(segment)

    def make_addressable(self) -> None:
        """A packed weight has no address of its own. All are stored raw at once, because doing so
        ends the leases behind earlier pointers."""
        self._patience.start_again()
        if self._any_packed:
            with self._model.lock:
                self.store_raw()

    def before_first_pass(self) -> None:
        model = self._model
        with model.lock:
            if self._may_pack_more and not fits_unpacked(model):
                self._pack(self._candidates())

    def before_pass(self) -> None:
        model = self._model
        if not model.device.is_capturing():
            model.when_free(lambda: self._choose_form(model))

    def _choose_form(self, model: Model) -> None:
        if not model.activity.starts:
            self.before_first_pass()
        while self._stacks:
            segment = self._stacks.pop()
            if isinstance(segment.source, PackedSource):
                model.change_source(segment, segment.source.raw())
                self.note_edit()
        if not (pools := model.pools()):
            return
        saved_bytes = sum(pool.saved_bytes for pool in pools)
        if is_short := streams(model):
            other_is_better = self._may_pack_more
        else:
            other_is_better = 0 < saved_bytes <= model.device.spare_bytes() and self._has_packed()
        if not other_is_better:
            self._patience.start_again()
        elif self._patience.has_run_out(sum(pool.stored_bytes for pool in pools) + saved_bytes):
            if is_short:
                self._pack(self._candidates())
            else:
                self.store_raw()

    def _has_packed(self) -> bool:
        with lock:
            return any(isinstance(each.source, PackedSource) for each in self._model.segments)

    def store_raw(self) -> None:
        model = self._model
        segments = [
            each for each in model.segments.in_order() if isinstance(each.source, PackedSource)
        ]
        make_way_for(model, segments)
        self._may_pack_more = True
        with Progress("unpacking weights", sum(each.size for each in segments)) as progress:
            for segment in segments:
                assert isinstance(segment.source, PackedSource)
                model.change_source(segment, segment.source.raw())
                progress.advance(segment.size)
        self._any_packed = False
        make_way_for(model, segments)
        model.device.runtime.empty_cache()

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

    def _with_room_in_ram(self, segments: list[Segment]) -> list[Segment]:
        """One that is in RAM only shrinks. The others are worth more than any locked file."""
        device = self._model.device
        sizes = [0 if s.source.takes_ram else int(MOST_PACKED_SHARE * s.size) for s in segments]
        device.replan(self._model.demand)  # for staging, which comes first
        device.unlock_weights(sum(sizes) - device.ram_for_copies())
        room = max(0, device.ram_for_copies())
        totals = zip(segments, sizes, accumulate(sizes), strict=True)
        return [segment for segment, size, total in totals if not size or total <= room]

    @in_plain_mode
    def _pack(self, wanted: list[Segment]) -> None:
        model, segments = self._model, wanted and self._with_room_in_ram(wanted)
        self._may_pack_more = len(segments) < len(wanted)
        if self._may_pack_more:
            warn_once(TOO_LITTLE_ROOM)
        if not segments:
            return
        waiting = deque((segment, segment.source.version()) for segment in segments)

        def install(packed: PackedSource | None) -> None:
            segment, version = waiting.popleft()
            model.count_bypass(segment.size)
            if segment.source.version() == version:  # or another thread has written to it
                segment.packable = bool(packed)
                if packed:
                    model.change_source(segment, packed)

        try:
            unpack = unpacker_for(model.device)
            if not unpack:
                return
            self._any_packed = True
            make_way_for(model, segments)
            sources = deque((each.source, each.slices or 1) for each in segments)
            pack_all(sources, model.device, unpack, install)
        except (torch.OutOfMemoryError, ExhaustedError):
            warn_once(TOO_LITTLE_ROOM)
        make_way_for(model, segments)
        model.device.runtime.empty_cache()
        model.device.replan()
