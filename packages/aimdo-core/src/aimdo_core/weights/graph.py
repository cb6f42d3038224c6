"""What one captured graph reads of a device's weights, and its launches.

The C core knows the addresses. This knows what may have happened to the weights on the host.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Container
from operator import methodcaller
from typing import TypeVar

import torch

from aimdo_core.backend.exhaustion import device_exhausted
from aimdo_core.backend.native import EXHAUSTED, HAZARD_EPOCH, IN_USE, OUTDATED, Access
from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError, CaptureError
from aimdo_core.device.device import Device, lock
from aimdo_core.device.registry import check_not_forked
from aimdo_core.device.workspaces import allocating
from aimdo_core.engine.lease import Slot
from aimdo_core.engine.model import Model, models_on
from aimdo_core.experts.cache import Cache
from aimdo_core.experts.captured import CapturedCaches
from aimdo_core.experts.locked import Locked
from aimdo_core.sources.source import Source

from .leasing import PATIENCE_SECONDS, abandon_operation, may_come_free, release_own_pointers
from .materialising import Materialisation, close_materialised, give_up_leases, this_thread
from .shared_storage import SharedStorage
from .weight import State, Weight

Result = TypeVar("Result")

_version = methodcaller("version")


class Graph:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._library = library = device.library
        self.is_renewable = allocating.in_compiled_call
        self._handle = handle = library.create("graph_create", device.handle)
        background.after_collection(self, lambda: library.call("graph_destroy", handle))
        # Weakly, so that a graph that is never dropped keeps no model alive.
        self._weights: dict[weakref.ref[Weight], SharedStorage | None] = {}
        self._models = weakref.WeakSet[Model]()
        self._shared: list[torch.UntypedStorage] = []  # by which they stay shared
        self._older: Container[Materialisation] = ()
        self._experts = CapturedCaches()
        self._outdated: str | None = None
        self._seen: tuple[int, list[weakref.ref[Source]], list[int]] = (0, [], [])

    # ---- Capturing ----

    def begin_recording(self) -> None:
        """Before the capture begins. If another is under way, its leases will be refused."""
        device = self._device
        if device.is_capturing():
            return
        give_up_leases()  # or the graph would have their addresses without our knowing
        release_own_pointers(device)
        for model in models_on(device):
            model.prepare_for_capture(is_renewable=self.is_renewable)
        device.workspaces.drop()
        self._older = weakref.WeakSet(this_thread.materialised.values())
        with lock:
            status = self._library.aimdo_graph_begin_recording(self._handle)
            if status != IN_USE:
                self._library.check(status)
                device.recording = self

    def note_weight(self, weight: Weight) -> None:
        """It is about to be leased, unless it is shared. A passing cast is the graph's own."""
        if weight.state is not State.CAST and weakref.ref(weight) not in self._weights:
            self._weights[weakref.ref(weight)] = weight.catch_up()
            self._shared += [weight.shared.storage[:]] if weight.shared else []
            self._models.add(weight.model)

    def note_experts(self, cache: Cache | None, locked: Locked, stream: int) -> None:
        self._experts.note(cache, locked, stream)

    def before_end(self) -> None:
        """Frees what was allocated for it while that is still a part of the graph."""
        if self._device.recording is self:
            self._experts.end()
            close_materialised(sparing=self._older)

    def end_recording(self) -> bool:
        """After the capture has ended. Returns whether it read any weight."""
        device = self._device
        try:
            if device.recording is self:
                device.recording = None
                give_up_leases()
                release_own_pointers(device)
        finally:
            self._library.aimdo_graph_end_recording(self._handle)
        with lock:
            for model in self._models:
                model.placer.graphs.add(self)
        return bool(self._weights)

    def close(self, why: str = "it has been reset") -> None:
        with lock:
            self._outdated = self._outdated or why
            for model in self._models:
                model.placer.graphs.discard(self)
            self._weights.clear()
            self._shared.clear()
            self._library.aimdo_graph_close(self._handle)  # what it cannot free goes with it

    # ---- Launching ----

    def launch(self, replay: Callable[[], Result]) -> Result:
        check_not_forked()
        if self._outdated or not self._seems_unchanged():
            self._catch_up()
        try:
            return self._launch(replay)
        finally:  # afterwards, so that the GPU does not wait for it
            for model in list(self._models):
                if threading.get_ident() not in model.calls:
                    model.next_pass()

    def _launch(self, replay: Callable[[], Result]) -> Result:
        library, stream = self._library, self._device.current_stream()
        deadline, before = time.monotonic() + PATIENCE_SECONDS, None
        while True:
            with lock:
                try:
                    status = library.aimdo_graph_begin_launch(self._handle, stream)
                    if not status:
                        return self._replay(replay, stream)
                    failure = self._error(status)
                finally:
                    if ending := library.aimdo_graph_end_launch(self._handle, stream):
                        raise self._error(ending)
            in_the_way = before is None or may_come_free(before, self._device)
            may_pass = status == IN_USE or (status == EXHAUSTED and in_the_way)
            if not may_pass or time.monotonic() > deadline:
                raise failure
            if before is None:
                self._tidy()
            else:
                time.sleep(0.001)
            before = self._device.transfers()

    def _replay(self, replay: Callable[[], Result], stream: int) -> Result:
        """After its other weights have their room, which the experts may have had to give."""
        self._derive_homes(stream)
        if ready := self._experts.ready(replay, stream):
            return ready()
        self._outdated = "its experts have been moved, or are no longer page-locked"
        raise self._error(OUTDATED)

    def _derive_homes(self, stream: int) -> None:
        """The core refills all other homes itself."""
        slots: dict[int, Slot] = {}
        while handle := self._library.aimdo_graph_next_underived(self._handle):
            if not slots:
                weights = filter(None, map(weakref.ref.__call__, self._weights))
                slots = {slot.handle: slot for each in weights if (slot := each.segment.slot)}
            try:
                if not (lease := slots[handle].lease(Access.HOME, stream)):
                    raise self._error(EXHAUSTED)
                lease.release()
            except BaseException:
                abandon_operation(self._device)
                raise

    def _seems_unchanged(self) -> bool:
        """Any change that the core is told of ends its epoch. Others show in a source's version."""
        epoch, sources, versions = self._seen
        with contextlib.suppress(AttributeError):  # a source is gone
            now = list(map(_version, map(weakref.ref.__call__, sources)))
            return now == versions and epoch == self._library.hazard[HAZARD_EPOCH]
        return False

    def _catch_up(self) -> None:
        epoch, sources, versions = self._library.hazard[HAZARD_EPOCH], [], []
        for reference, shared in self._weights.items():
            weight = reference()
            if not weight or weight.state is State.GONE:
                self.close("a weight that it reads has been moved, replaced or restored")
                break
            if weight.catch_up() is not shared:
                self.close(f"other code has the memory of {weight.name!r}")
                break
            sources.append(weakref.ref(weight.source))
            versions.append(weight.segment.seen_version)
        if self._outdated:
            raise self._error(OUTDATED)
        self._seen = epoch, sources, versions

    def _tidy(self) -> None:
        give_up_leases()
        release_own_pointers(self._device)
        self._device.runtime.empty_cache()
        with contextlib.suppress(AimdoError):
            self._device.poll()

    def _error(self, status: int) -> AimdoError:
        if status == EXHAUSTED:
            return device_exhausted(
                "no room for the weights that were resident when this graph was captured: free "
                "some tensors, raise vram_limit, or capture the graph again, so that they stream"
            )
        if status != OUTDATED:
            return self._library.error(status)
        self.close(self._library.aimdo_last_error().decode(errors="replace"))
        return CaptureError(f"this graph is out of date, since {self._outdated}: capture it again")
