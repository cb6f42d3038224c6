"""Packs as much of a model as its waiting calls for, once that has cost what packing would.

So no job spends much longer on packing than it has already lost for want of it. The work is done a
little before each pass. The passes that follow are its trial, and it is undone unless they are
faster.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter

import torch

from aimdo_core.base.errors import logger
from aimdo_core.base.sizes import format_size
from aimdo_core.device.device import lock
from aimdo_core.device.workspaces import allocating
from aimdo_core.packing.packed_source import PackedSource
from aimdo_core.packing.unpacking import unpacker_for
from aimdo_core.sources.ram import Ram
from aimdo_core.sources.written import Written
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .forms import streams
from .model import Model
from .pace import Pace, Paces
from .repacker import Repacker
from .segment import Segment

# However slow they are, no fewer make a job that is worth packing for, or a trial.
LEAST_PASSES = 6
# Even a perfect overlap waits for the first weights of a pass.
NEGLIGIBLE_WAIT = 0.03
# Measured on FLUX. The first is for compiling the kernel, and for the slower passes in between.
SET_UP_SECONDS, BYTES_PER_SECOND = 1.0, 4e9
RAW_BYTES_PER_SECOND = 1e9  # storing them raw again
SAVED_SHARE = 0.29
# Uploads are never quite even, so the bus must be idle for a part of the pass.
BUS_SLACK = 0.1
# Waiting for more of a pass than this, it needs to stream nothing at all.
MOSTLY = 0.5
# Each packed weight costs a launch, so those that are this many times smaller come last.
LARGEST_PER_SMALL = 3
# Or as long as a pass. Each pause has a fixed cost of about a tenth of this.
PAUSE_SECONDS = 0.5
# For torch's cache, the watermark and the page locks, before a graph fixes them.
SETTLING_PASSES = 3
# After each attempt that fails, the next waits this many times as long.
BACK_OFF = 4
# What a program captures by hand, it is taken to replay this often.
REPLAYS = 1000


@dataclass
class _Trial:
    before: Pace
    seconds: float = 0.0  # that packing took. It lasts as long, for a cache of experts to warm up
    segments: weakref.WeakSet[Segment] = field(default_factory=weakref.WeakSet)


class PackWhenItPays(Repacker):
    compress = None
    follows_graphs = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._back_off, self._bytes_per_second = 1, BYTES_PER_SECOND
        self._pause_seconds, self._has_kernel = PAUSE_SECONDS, False
        self._start_again()

    def note_edit(self) -> None:
        super().note_edit()
        self._start_again()

    def _start_again(self) -> None:
        """Any thread may come here, so it replaces what the others may be using."""
        self._queue: list[weakref.ref[Segment]] = []  # of those to change, in order
        self._paces, self._due_seconds = Paces(), SET_UP_SECONDS * self._back_off
        self._trial: _Trial | None = None
        self.unsettled_passes = 0

    def make_addressable(self) -> None:
        self._back_off *= BACK_OFF if self._any_packed else 1
        super().make_addressable()

    def is_deciding(self) -> bool:
        if self.unsettled_passes or self._trial:
            return True
        if self._back_off > 1 or not streams(self._model):
            return False
        return self._paces.count < LEAST_PASSES or bool(self._wanted(self._paces.usual()))

    def before_capture(self) -> None:
        """No form can change under such a graph, so this is the last chance."""
        paces = self._paces
        self._model.experts.time_misses()
        if not self.unsettled_passes and paces.note_pass(self._model, in_graph=True):
            wanted = self._wanted(pace := paces.usual())
            if REPLAYS * pace.wait_seconds >= self._cost_seconds(wanted, pace) * self._back_off:
                self._begin(wanted, _Trial(pace))
        if self._queue:
            self._pause_seconds = math.inf
            self._change_some()
        self._start_again()

    def _choose_form(self) -> None:
        model = self._model
        if allocating.in_graph_pool:
            return
        if self._queue and self._trial and not self._has_kernel:
            self._has_kernel = True
            with suppress(torch.OutOfMemoryError):
                in_plain_mode(unpacker_for)(model.device)  # which takes a pause of its own
        elif self._queue:
            self._change_some()
        elif self.unsettled_passes:
            self.unsettled_passes -= 1
        elif trial := self._trial:
            self._judge(trial, self._paces)
        elif streams(model):
            self._patience.start_again()
            self._count_waiting(self._paces)
        elif self._any_packed and self._would_fit_raw():
            self._begin(self._packed(), None)
        model.dense.is_timed = bool(self._trial or model.experts.pool)

    # ---- Deciding ----

    def _note_pass(self, paces: Paces) -> bool:
        """Whether they are now enough to go by."""
        is_news = paces.note_pass(self._model, in_graph=bool(self._model.placer.graphs))
        return is_news and paces.count >= LEAST_PASSES

    def _count_waiting(self, paces: Paces) -> None:
        if not self._note_pass(paces) or paces.wait_seconds < self._due_seconds:
            return
        wanted = self._wanted(pace := paces.usual())
        if not wanted:
            self._due_seconds *= 2
        elif paces.wait_seconds < (due := self._cost_seconds(wanted, pace) * self._back_off):
            self._due_seconds = due
        else:
            size = format_size(sum(each.size for each in wanted))
            logger.info("packing %s of weights, after %.1f s of waiting", size, paces.wait_seconds)
            self._begin(wanted, _Trial(pace))

    def _wanted(self, pace: Pace) -> list[Segment]:
        """Unpacking takes the GPU's time, so no more than will end the waiting."""
        candidates = [each for each in self._candidates() if self._may_pack_unasked(each)]
        stacks = [each for each in candidates if each.cached]
        wanted = stacks if pace.miss_seconds > NEGLIGIBLE_WAIT * pace.seconds else []
        if (share := pace.stall_seconds / pace.seconds) > NEGLIGIBLE_WAIT:
            spared = 1 if share > MOSTLY else BUS_SLACK + share * (1 - BUS_SLACK)
            used = _from_the_top([each for each in candidates if each.slot and each.work])
            largest = max((each.size for each in used), default=0)
            used.sort(key=lambda each: LARGEST_PER_SMALL * each.size < largest)
            wanted += _first(used, spared * pace.uploaded_bytes / SAVED_SHARE)
        return wanted

    def _may_pack_unasked(self, segment: Segment) -> bool:
        """Not one that is being trained, nor one whose RAM the program holds, and would keep."""
        source = segment.source
        is_trained = isinstance(source, Written) and self._model.has_trained
        return not (is_trained or (isinstance(source, Ram) and source.is_held_by_others))

    def _cost_seconds(self, wanted: Sequence[Segment], pace: Pace) -> float:
        """Each goes to the device and back, which takes longer from a disk."""
        rate = self._bytes_per_second
        if pace.stall_seconds > pace.miss_seconds:
            rate = min(rate, max(1, pace.uploaded_bytes) / pace.seconds / 2)
        return SET_UP_SECONDS + sum(each.size for each in wanted) / rate

    def _judge(self, trial: _Trial, paces: Paces) -> None:
        if not self._note_pass(paces) or paces.seconds < trial.seconds:
            return
        pace, self._trial = paces.usual(), None
        if pace.seconds >= trial.before.seconds and pace.compares_with(trial.before):
            logger.info("unpacking weights, since packing them has made no pass faster")
            self._back_off *= BACK_OFF
            self._begin([each for each in self._packed() if each in trial.segments], None)

    # ---- Changing ----

    def _begin(self, segments: Sequence[Segment], trial: _Trial | None) -> None:
        """To pack them, given a trial, and otherwise to store them raw."""
        self._start_again()
        if segments:
            self._pause_seconds = max(PAUSE_SECONDS, trial.before.seconds if trial else 0)
            self._trial, self.unsettled_passes = trial, SETTLING_PASSES
            self._queue = list(map(weakref.ref, _from_the_top(segments)))
            self._model.form += 1

    def _change_some(self) -> None:
        model, trial, began = self._model, self._trial, perf_counter()
        queue = self._queue
        left = [s for each in queue if (s := each()) and s.in_model and id(s) not in model.exported]
        rate = self._bytes_per_second if trial else RAW_BYTES_PER_SECOND
        segments = _first(left, self._pause_seconds * rate)
        queue[:] = map(weakref.ref, left[len(segments) :])
        if not trial:
            self._in_place(segments, self._store_raw_if_room)
            return
        self._in_place(segments, self._pack_if_room)
        seconds = perf_counter() - began
        trial.seconds += seconds
        trial.segments.update(each for each in segments if isinstance(each.source, PackedSource))
        if seconds > 2 * self._pause_seconds:  # as from a disk
            self._bytes_per_second = sum(each.size for each in segments) / seconds or 1
        if not (self._queue or trial.segments):
            self._back_off *= BACK_OFF
            self._start_again()

    def _pack_if_room(self, wanted: Sequence[Segment]) -> None:
        segments = self._with_room_in_ram(wanted)
        # One that was written on the device takes no RAM until it is brought back.
        written_bytes = sum(each.size for each in segments if isinstance(each.source, Written))
        has_room = segments and self._model.device.system_has_ram_for(written_bytes)
        if not (has_room and self._pack(segments, is_a_part=True)) or len(segments) < len(wanted):
            self._queue.clear()

    def _store_raw_if_room(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            if segment.source.origin or self._model.device.system_has_ram_for(segment.size):
                self._store_raw([segment])

    def _in_place(
        self, segments: Sequence[Segment], change: Callable[[Sequence[Segment]], None]
    ) -> None:
        """Leaves the others where they are, and the model with the VRAM that it had."""
        model, placement = self._model, self._model.placement
        with lock:
            for graph in list(model.placer.graphs):
                graph.close()
            offsets = {each: each.offset for each in model.segments if each.slot}
            stacks = [each for each in segments if each.cached]
            watermark = placement.vbar.watermark() if placement else 0
        change(segments)
        model.device.runtime.empty_cache()
        with suppress(torch.OutOfMemoryError):  # their next use will try again
            model.experts.take_again(stacks)
        with lock:
            model.dense.close_gaps(offsets)
            if placement and placement is model.placement:
                placement.vbar.set_watermark(watermark)


def _from_the_top(segments: Sequence[Segment]) -> list[Segment]:
    """Those that stream come first, and any number of them is spread evenly over the pass."""
    return sorted(segments, key=lambda each: -each.offset)


def _first(segments: Sequence[Segment], size: float) -> list[Segment]:
    """As few as have that many bytes."""
    totals = accumulate((each.size for each in segments), initial=0)
    return [each for each, before in zip(segments, totals, strict=False) if before < size]
