"""Begins and ends spilling on one device.

Nothing is watched until an allocation finds no VRAM. The core then serves that from RAM, and turns
on the dispatch key by which the thread's next operators arrive here.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from aimdo_core.backend import native
from aimdo_core.base import background, patching
from aimdo_core.base.errors import AimdoError, logger
from aimdo_core.base.interrupts import if_free
from aimdo_core.base.sizes import format_size
from aimdo_core.device.device import Device
from aimdo_core.device.spill import Figures, Pass
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.out_of_memory import OPENING
from aimdo_core.torch_compat.storage_layout import key_setter

from . import interception, tracking
from .moves import Mover
from .operation import Operation
from .operators import Kind, Reading, kind_of
from .room import Room
from .transfers import Transfers

# Page-locking is slow, so RAM is kept for this long after it was last needed.
LINGER_SECONDS = 10.0
_EXPLAINED = "\naimdo: "


class _Thread(threading.local):
    def __init__(self) -> None:
        self.passes: list[Pass] = []  # of its calls, the innermost last


_thread = _Thread()
_spillers: list[Spiller] = []
_active: list[Spiller] = []  # from their first overflow until they rest


class Spiller:
    def __init__(self, device: Device) -> None:
        self._device, self._library = device, device.library
        self.memory = device.runtime.tensor_memory(device.ordinal, device.transfers().copy_stream)
        self._room = Room(device, self.memory)
        self.transfers = Transfers(device, self.memory, Mover(device, self.memory))
        self.before_rest: Callable[[], object] = lambda: None  # for whoever uses those
        self._is_training = False  # RAM then holds tensors that need no watching
        self._lock = threading.RLock()
        self._pass = Pass()
        self._seen = native.SpillInfo()  # as we last knew it
        self._refusals = 0  # as the pass began
        self._needed_at = 0.0
        self._stream = self._noted_bytes = 0
        self._is_scattered = False
        self._unseen_at: object = None
        interception.serve(_handle)
        patching.install(tracking.PATCHES)
        self._library.aimdo_spill_set_key(key_setter(), int(interception.KEY))
        interception.watchers.append(self._library.aimdo_spill_is_watched)
        _spillers.append(self)
        background.watch(self._poll, lambda: None)

    def info(self) -> native.SpillInfo:
        return self._library.describe(native.SpillInfo, "spill_describe", self._device.handle)

    # ---- Passes ----

    def begin_pass(self, record: Pass) -> None:
        self._pass = record
        self._room.begin_pass()
        record.peak_bytes = 0

    def enter_call(self, record: Pass) -> None:
        _thread.passes.append(record)
        self._library.aimdo_thread_set_in_call(True)
        info = self.info()
        self._refusals = info.refusals
        has_spilled = self.has_tensors_in_ram() if self._is_training else info.lent_bytes
        if (record.was_short or has_spilled) and not self._device.is_capturing():
            with self._lock:
                self._start()
                self._room.cache_has_ram |= bool(info.lent_bytes)
            self._library.aimdo_spill_watch_thread(True)

    def leave_call(self, record: Pass) -> None:
        """May be repeated."""
        if record not in _thread.passes:
            return
        is_concerned = self.is_concerned(())
        try:
            if is_concerned:
                with self._lock, interception.unseen(), internals.without_function_modes():
                    self._finish_call(record)
        except AimdoError as error:  # the tensors are whole, and the call has done its work
            logger.debug("aimdo: spilled tensors stay in RAM: %s", error)
        self._library.aimdo_thread_set_in_call(len(_thread.passes) > 1)
        _thread.passes.remove(record)
        if is_concerned and record.was_short:
            self._library.aimdo_thread_linger()
        if is_concerned or interception.is_on():
            _let_thread_go()

    def _finish_call(self, record: Pass) -> None:
        self._catch_up(None)
        record.was_short = self._room.was_short
        if len(_thread.passes) > 1:
            return
        if self._device.current_stream() == self._stream:
            self._room.bring_all_back()
        if record.was_short:
            self._room.empty_cache()
        self._library.aimdo_spill_release_pages(self._device.handle)

    def _start(self) -> None:
        self._needed_at = time.monotonic()
        if self in _active:
            return
        interception.serve(_handle)
        self.memory.begin_spilling()
        self._room.tracker.graphs_may_read = self.memory.has_graphs()
        self._stream, self._is_scattered = self._device.current_stream(), True
        _active.append(self)

    def begin_training(self) -> None:
        """Before `transfers` takes any RAM."""
        with self._lock:
            self._is_training = True
            self._start()

    def operators_moved_bytes(self) -> int:
        return self._room.mover.moved_bytes

    def has_tensors_in_ram(self) -> bool:
        with self._lock:
            # A storage that was resized has left RAM unseen.
            return any(each.in_ram for each in self._room.tracker) and self.info().lent_bytes > 0

    def _poll(self) -> bool:
        if self in _active and time.monotonic() - self._needed_at > LINGER_SECONDS:
            self.rest()
        elif self in _active:  # a prompt's blocks do not fit the tokens that follow it
            self._library.aimdo_spill_trim_idle(self._device.handle, int(LINGER_SECONDS * 1e9))
        return False

    def rest(self) -> None:
        """Gives back the RAM that is not in use. With none in use, torch allocates as it did."""
        if_free(self._lock, self._rest)  # its holder may be waiting for the background thread

    def _rest(self) -> None:
        if not self._device.is_capturing():
            self.before_rest()
        is_over = not self.info().lent_bytes  # asked first, as any thread may free a tensor
        self._library.aimdo_spill_release_pages(self._device.handle)
        self._library.aimdo_spill_trim(self._device.handle)
        self._room.forecast.owed_bytes = 0
        if self in _active and is_over:
            self.memory.end_spilling()
            self._is_training = False
            _active.remove(self)

    # ---- Operators ----

    def _catch_up(self, position: object) -> None:
        """With what has happened since the last operator that we saw."""
        info, room = self.info(), self._room
        if info.captures != self._seen.captures:  # a graph keeps the addresses that it read
            room.tracker.fix_all()
            room.tracker.graphs_may_read = self in _active
        if info.overflowed_bytes != self._seen.overflowed_bytes:
            self._start()
            self._is_scattered |= not room.was_short  # as the pass has gone so far
            # We may be inside the operator that overflowed, and cannot know what it has read.
            self._unseen_at, room.cache_has_ram, room.was_short = position, True, True
        room.may_move = position is None or position != self._unseen_at
        piece_bytes = info.piece_bytes - self._seen.piece_bytes
        self._is_scattered |= piece_bytes > 0
        self._seen = info
        room.tidy()
        if self._is_scattered and room.may_move and position is not None:
            self._is_scattered, self._unseen_at = False, None
            room.search()
            room.compact([])
        self._note_peak(info.lent_bytes + piece_bytes)

    def _note_peak(self, size: int) -> None:
        if _thread.passes:
            self._pass = _thread.passes[-1]
        elif not self._library.aimdo_thread_runs_a_model():
            return
        elif size != self._noted_bytes:  # a method other than `forward` marks no pass
            module = tracking.running_modules()[0]
            found = (client.pass_within(module) for client in list(self._device.clients))
            self._pass = next(filter(None, found), self._pass)
        self._noted_bytes = size
        self._pass.peak_bytes = max(self._pass.peak_bytes, size)

    def is_concerned(self, args: tuple[Any, ...]) -> bool:
        if self not in _active and self.info().overflowed_bytes == self._seen.overflowed_bytes:
            return False
        first = args[0] if args else None
        is_elsewhere = type(first) is torch.Tensor and first.device != self._device.torch_device
        return not (is_elsewhere and len(_spillers) > 1) and not self._device.is_capturing()

    def run(self, kind: Kind, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        # A block is safe to reuse only on the stream that it was allocated for.
        is_aside = self._device.current_stream() != self._stream or "record_stream" in kind.name
        try:
            self._library.aimdo_spill_use_pages(0 if is_aside else self.memory.page_bytes)
            with self._lock:
                self._catch_up(_callers_position())
                operation = Operation(self._room, kind, args, kwargs)
                if not is_aside:
                    if not self._library.aimdo_thread_runs_a_model():
                        self._room.bring_all_back()
                    operation.plan()
                before = self.info().overflowed_bytes
            result = operation.run(call)
            with self._lock:
                info = self.info()
                made = operation.finish(result, info.overflowed_bytes - before)
                for tracked in (*operation.arguments, *made) if is_aside else ():
                    tracked.fix()
                self._room.cache_has_ram |= info.overflowed_bytes != self._seen.overflowed_bytes
                self._seen.overflowed_bytes = info.overflowed_bytes
                self._note_peak(info.lent_bytes)
                if self._room.was_short or info.lent_bytes:
                    self._start()  # it may have come to rest during a long operator
            return result
        finally:
            self._library.aimdo_spill_use_pages(0)

    def make_room(self, size: int) -> None:
        """For weights, once no other weight can give way."""
        if not self._device.limits.spill or not self._library.aimdo_thread_runs_a_model():
            return
        self._library.aimdo_spill_watch_thread(True)
        with self._lock, interception.unseen(), internals.without_function_modes():
            self._start()
            self._catch_up(_callers_position())
            self._room.make_for_weights(size)
            self._library.aimdo_spill_release_pages(self._device.handle)

    # ---- Caches that append ----

    def holds(self, tensor: torch.Tensor) -> bool:
        """In RAM."""
        with self._lock:
            tracked = self._room.tracker.track(tensor)
        return bool(tracked and tracked.in_ram and self._device.current_stream() == self._stream)

    def allocate_in_ram(self, size: int) -> torch.UntypedStorage | None:
        with self._lock:
            return self._room.try_allocating(size, in_ram=True)

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """One that was made unseen."""
        with self._lock:
            self._room.tracker.track(tensor, is_new=True)
        return tensor

    # ---- For people ----

    def figures(self) -> Figures:
        mover = self._room.mover
        if not self._device.clients:
            self.transfers.give_up_all()
        if self.info().lent_bytes and not self._device.is_capturing():
            with self._lock:
                self._room.empty_cache()
        if not self._device.clients:
            with self._lock:
                self._rest()
        info = self.info()
        moved_bytes = mover.moved_bytes + self.transfers.moved_bytes + info.overflowed_bytes
        return Figures(info.lent_bytes, info.locked_bytes, moved_bytes, mover.waited_seconds)

    def explain(self, error: RuntimeError) -> None:
        if not self.memory.is_exhaustion(error) or _EXPLAINED in str(error):
            return
        reason = self.why_nothing_spilled()
        error.args = (f"{error}{_EXPLAINED}{reason}",) if reason else error.args
        if not isinstance(error, torch.OutOfMemoryError):  # the simulator's
            raise torch.OutOfMemoryError(f"{OPENING} {error}") from None

    def why_nothing_spilled(self) -> str | None:
        info, limits = self.info(), self._device.limits
        if not limits.spill:
            return "Every weight has given way, and with spill=False other tensors do not."
        if self._device.is_capturing():
            return (
                "Tensors cannot spill to RAM while a graph is captured: run this without a graph, "
                "or on a smaller input."
            )
        if info.refusals == self._refusals:
            return None
        setting, limit = limits.on_spilling()
        return (
            f"RAM has no room for it either: {format_size(info.lent_bytes)} has spilled "
            f"there, {format_size(self._library.aimdo_available_ram_bytes())} is available, and "
            f"{setting} is {format_size(limit)}. Free some RAM, raise that limit, or use a smaller "
            "input."
        )


def holding(tensor: torch.Tensor) -> Spiller | None:
    """The one that has it in RAM, if this thread may work on it there."""
    for spiller in _active if interception.is_on() else ():
        if spiller.is_concerned((tensor,)) and spiller.holds(tensor):
            return spiller
    return None


def _caller() -> FrameType:
    frame: FrameType = internals.frame_above(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def _callers_position() -> object:
    """The instruction of the program's that has led here."""
    frame = _caller()
    return id(frame), frame.f_code, frame.f_lasti


def _let_thread_go() -> None:
    """Unless it runs a model, or the program may yet read what is in RAM."""
    library = _spillers[0]._library
    is_needed = library.aimdo_thread_runs_a_model() and _active
    if not is_needed and not any(each.has_tensors_in_ram() for each in _active):
        library.aimdo_spill_watch_thread(False)


def _after_fork() -> None:
    """A loader's worker computes on the host, and may touch neither the device nor our locks."""
    tracking.moving._at_fork_reinit()  # type: ignore[attr-defined]
    if _spillers:
        _spillers[0]._library.aimdo_spill_watch_thread(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _run(kind: Kind, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not (internals.transform_is_on() or internals.compile_context()):
        for spiller in _spillers:
            if spiller.is_concerned(args):
                return spiller.run(kind, call, args, kwargs)
    return call(*args, **kwargs)


def _handle(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = kind_of(operator)
    if kind.reading is Reading.UNKNOWN and not internals.is_calling(_caller(), operator):
        kind = kind._replace(read_count=0)  # C++ has called it, and may have their addresses
    if _thread.passes:
        return _run(kind, operator, args, kwargs)
    # autograd's threads are given the key, of which the core knows nothing.
    _spillers[0]._library.aimdo_spill_watch_thread(True)
    result = _run(kind, operator, args, kwargs)
    _let_thread_go()
    return result


@never_compiled
def launch(kind: Kind, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what reaches tensors' memory with no operator, as a compiler's kernel does."""
    if not interception.is_on():
        return call(*args, **kwargs)
    with interception.unseen():
        return _run(kind, call, args, kwargs)
