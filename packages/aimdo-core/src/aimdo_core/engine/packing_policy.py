"""Decides when a model's weights are held packed: only while they would not fit as they are."""

import time
import weakref
from collections import deque

import torch

from aimdo_core.base.errors import ExhaustedError, warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import MIB
from aimdo_core.device import sizing
from aimdo_core.device.device import lock
from aimdo_core.packing.format import BLOCK_BYTES, MAX_RAW_BYTES
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.packing.packer import pack_all
from aimdo_core.packing.unpacking import unpacker_for
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .model import Model, PackingPolicy
from .segment import Segment

# Unpacking a weight costs the host what moving a megabyte costs the bus.
MIN_PACKED_BYTES, MODEL_PER_MIN_PACKED = 4 * MIB, 4096
# A change of form takes seconds, so the reason for it must have lasted some times as long.
PATIENCE_PASSES = 3
PATIENCE_SECONDS_PER_BYTE = 1e-9
MAX_DOUBLINGS = 4
# If more than this share of a model changes form, the rest is laid out anew with it.
MOST_KEPT_IN_PLACE = 1 / 4


class PackWhileShort(PackingPolicy):
    def __init__(self, model: Model) -> None:
        self._model: Model = weakref.proxy(model)
        self._changes = 0
        self._may_pack_more, self._any_packed = True, False
        self._passes, self._since = 0, 0.0  # for which the other form has seemed better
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
        self._passes, self._may_pack_more = 0, True

    def note_stack(self, segment: Segment) -> None:
        self._stacks.add(segment)

    def make_addressable(self) -> None:
        """A packed weight has no address of its own. All are stored raw at once, because doing so
        ends the leases behind earlier pointers."""
        self._passes = 0
        if self._any_packed:
            with self._model.lock:
                self.store_raw()

    def before_first_pass(self) -> None:
        model = self._model
        with model.lock:
            wanted = sum(segment.size for segment in model.segments.whole())
            if self._may_pack_more and self._room(wanted) < wanted:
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
        placement, cache = model.placement, model.experts.pool
        if not (pools := model.pools()):
            return
        saved_bytes = sum(pool.saved_bytes for pool in pools)
        streams = bool(cache and cache.is_short()) or bool(
            placement and placement.is_short() and placement.last_pass().uploaded_bytes
        )
        if streams:
            other_is_better = self._may_pack_more
        else:
            other_is_better = 0 < saved_bytes <= model.device.spare_bytes()
        if not other_is_better:
            self._passes = 0
        elif self._has_lasted(sum(pool.stored_bytes for pool in pools) + saved_bytes):
            self._changes, self._passes = self._changes + 1, 0
            if streams:
                self._pack(self._candidates())
            else:
                self.store_raw()

    def store_raw(self) -> None:
        model = self._model
        segments = [
            each for each in model.segments.in_order() if isinstance(each.source, PackedSource)
        ]
        self._make_way_for(segments)
        self._may_pack_more = True
        with Progress("unpacking weights", sum(each.size for each in segments)) as progress:
            for segment in segments:
                assert isinstance(segment.source, PackedSource)
                model.change_source(segment, segment.source.raw())
                progress.advance(segment.size)
        self._any_packed = False
        self._make_way_for(segments)
        model.device.runtime.empty_cache()

    def _make_way_for(self, changing: list[Segment]) -> None:
        """Before a change of form, and after it, since another thread may have placed it again."""
        model = self._model
        model_bytes = sum(segment.size for segment in model.segments.in_order())
        if sum(segment.size for segment in changing) > MOST_KEPT_IN_PLACE * model_bytes:
            model.placer.unplace()

    def _has_lasted(self, model_bytes: int) -> bool:
        if not self._passes:
            self._since = time.monotonic()
        self._passes += 1
        patience = 1 << min(self._changes, MAX_DOUBLINGS)
        seconds = patience * PATIENCE_SECONDS_PER_BYTE * model_bytes
        return (
            self._passes >= patience * PATIENCE_PASSES and time.monotonic() - self._since >= seconds
        )

    def _room(self, wanted: int) -> int:
        model = self._model
        device, placement = model.device, model.placement
        held_bytes = placement.vbar.held_bytes() if placement else 0
        if device.spare_bytes() + held_bytes < wanted:
            device.runtime.empty_cache()
        with lock:
            return device.spare_bytes() + held_bytes + model.activity.demote_idle_others()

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
            and least <= segment.size <= most
            and not (segment.slices and segment.size % (segment.slices * BLOCK_BYTES))
            and not (isinstance(segment.source, PackedSource) or id(segment) in model.exported)
            and (segment.source.takes_ram or not integrated)
        ]

    @in_plain_mode
    def _pack(self, segments: list[Segment]) -> None:
        model = self._model
        self._may_pack_more = False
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
            self._make_way_for(segments)
            model.device.replan(model.demand)  # for staging
            sources = deque((each.source, each.slices or 1) for each in segments)
            pack_all(sources, model.device, unpack, install)
        except (torch.OutOfMemoryError, ExhaustedError):
            warn_once(
                "there is too little RAM or VRAM to pack all the weights, so some stay as they are"
            )
        self._make_way_for(segments)
        model.device.runtime.empty_cache()
        model.device.replan()
