"""Follows the training steps on one device, and decides what of their state waits in RAM.

Weights come first, since every batch reads them twice. Then come gradients, and last the
optimiser's state, which a step reads once. Activations displace them all.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Concatenate, NamedTuple, ParamSpec

from torch import Tensor

from aimdo_core.base.interrupts import Result, if_free
from aimdo_core.device.device import Device, lock
from aimdo_core.engine.model import Model, models_on
from aimdo_core.spilling import interception
from aimdo_core.spilling.spiller import Spiller
from aimdo_core.spilling.tracking import MIN_BYTES
from aimdo_core.spilling.transfers import Storage
from aimdo_core.tensor.offloaded import is_dense
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import has_strides

from . import remaking, saving_hooks
from .activations import Activations, Saved
from .gradients import Gradients, gradient_of
from .room import StepRoom

# Parameters that take less of the card than this, as adapters do, keep their gradients and state
# there: moving those is never hidden, where streaming a weight often is.
CARD_PER_FEW = 16
# Weights take this many passes to grow into the room that they have been given.
PASSES_TO_SETTLE = 3
# The last gradients have this part of the next forward pass to leave in, well before its peak.
PASS_PER_DEPARTURES = 3

# Calls with gradients on, by their thread and the id of their model: how many nodes autograd had
# recorded before, and whether the call is followed.
_calls: dict[tuple[int, int], tuple[int, bool]] = {}
_frozen = weakref.WeakSet[Model]()  # whose last such call recorded none

_Arguments = ParamSpec("_Arguments")
_Method = Callable[Concatenate["Training", _Arguments], Result]


class _Lasting(NamedTuple):
    """State and gradients, the first to leave first. Each gradient comes with its parameter."""

    in_vram: list[tuple[Tensor, Tensor | None]]
    in_ram: list[tuple[Tensor, Tensor | None]]


def _alone(method: _Method[_Arguments, Result]) -> _Method[_Arguments, Result]:
    """Under the lock, and where neither function modes nor our interception see its operators."""

    @never_compiled
    def guarded(self: Training, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Result:
        with self._lock, interception.unseen(), internals.without_function_modes():
            return method(self, *args, **kwargs)

    return guarded


class Training:
    def __init__(self, device: Device) -> None:
        assert isinstance(device.spilling, Spiller)
        self._device, self._spiller, self._lock = device, device.spilling, threading.RLock()
        self.room = room = StepRoom(device, device.spilling)
        self._parameters = weakref.WeakValueDictionary[int, Tensor]()
        self._gradients, self._activations = Gradients(room, self._parameters), Activations(room)
        self._state = weakref.WeakValueDictionary[int, Tensor]()
        self._had_room = weakref.WeakSet[Model]()  # in their last pass, for all that it saved
        self._hook = _Hook(self)
        self._seen = self._shortage()
        self._packs = self._packs_before = 0  # in this pass, and in the last
        self._lasting_bytes = self._passes_to_wait = 0
        self._credit_bytes = 0  # of VRAM, that new state has taken since the last pass
        self.has_optimiser = self._was_called = False
        self._spiller.before_rest = functools.partial(if_free, self._lock, self._rest)

    # ---- Passes ----

    def before_call(self, model: Model, trained: list[Tensor]) -> None:
        self.follow(trained)
        self._begin_pass(model)
        self._was_called = True
        if model not in self._had_room and self._device.limits.spill:
            saving_hooks.begin(self, model)

    def after_step(self) -> None:
        """Nothing else marks the passes of a model of which only parts are called."""
        self.give_up_transfers()  # of a backward pass that the step's closure ran
        if not self._was_called and self._gradients.have_accumulated():
            self._begin_pass(None)
        self._was_called = False

    @_alone
    def _begin_pass(self, model: Model | None) -> None:
        gradients = map(gradient_of, self._parameters.values() if model else ())
        if self._gradients.begin_pass(any_exist=any(each is not None for each in gradients)):
            self._device.runtime.empty_cache()  # so that those weights return
        self._activations.begin_pass()
        least_free_bytes, lasting = self.room.least_free_bytes, self._lasting()
        self.room.begin_pass(sum(each.nbytes for each, _ in lasting.in_vram))
        trained_bytes = sum(each.nbytes for each in self._parameters.values())
        self._gradients.stay = CARD_PER_FEW * trained_bytes <= self.room.card_bytes
        if model:
            self._rebalance(model, lasting, least_free_bytes)

    def after_call(self, model: Model) -> None:
        """May be repeated."""
        saving_hooks.end(model)
        self._end_call(model)
        if model not in _frozen:
            model.continue_pass()
            self._device.library.aimdo_thread_linger()

    @_alone
    def _end_call(self, model: Model) -> None:
        self._gradients.finish_departures()
        self._activations.end_pass()
        self._packs_before, self._packs = self._packs, 0
        left_bytes = self.room.measure().in_all - self._activations.spared_bytes
        has_room = left_bytes >= 2 * self.room.margin_bytes and not _lacking_bytes([model])
        (self._had_room.add if has_room else self._had_room.discard)(model)

    @_alone
    def give_up_transfers(self) -> None:
        self._gradients.give_up_transfers()
        self._activations.give_up_transfers()
        self.room.transfers.give_up_all()

    def _rest(self) -> None:
        """A program may stop anywhere, and a transfer holds memory on both sides."""
        self.room.transfers.end_all()
        self.give_up_transfers()

    def follow(self, parameters: Iterable[Tensor]) -> None:
        for each in parameters:
            is_new = each.requires_grad and self._parameters.get(id(each)) is not each
            if is_new and self._is_worth_moving(each) and each.is_leaf:
                self._parameters[id(each)] = each
                if self._hook not in (getattr(each, internals.HOOK_TABLES[1]) or {}).values():
                    each.register_post_accumulate_grad_hook(self._hook)  # type: ignore[no-untyped-call]

    def forget(self, tensor: Tensor) -> None:
        """Until it is next followed."""
        self._parameters.pop(id(tensor), None)
        self._state.pop(id(tensor), None)

    def _is_worth_moving(self, tensor: Tensor) -> bool:
        is_large = tensor.numel() * tensor.element_size() >= MIN_BYTES
        return is_large and tensor.device == self._device.torch_device and has_strides(tensor)

    def note_state(self, tensors: Iterable[object]) -> None:
        """An optimiser's."""
        for each in tensors:
            if type(each) is Tensor and self._is_worth_moving(each) and is_dense(each):
                self._state[id(each)] = each

    @_alone
    def allocate_in_ram(self, size: int) -> Storage | None:
        if not self.room.may_move():
            return None
        self._spiller.begin_training()
        return self.room.transfers.allocate(size, in_ram=True)

    def has_room_for_state(self, size: int) -> bool:
        """In VRAM, which it then counts on."""
        if self._gradients.stay:
            return True
        left_bytes = min(self.room.least_free_bytes, self.room.left_after(size).beside_weights)
        if left_bytes - self._credit_bytes < size + self.room.window_bytes:
            return False
        self._credit_bytes += size
        return True

    # ---- What lasts from one pass to the next ----

    def _shortage(self) -> tuple[int, int]:
        """Running totals: of what has overflowed, and of what operators have had to move."""
        return self._spiller.info().overflowed_bytes, self._spiller.operators_moved_bytes()

    def _lasting(self) -> _Lasting:
        """Less the gradients that are on their way."""
        found: list[tuple[Tensor | None, Tensor | None]] = []
        found += ((each, None) for each in self._state.values())
        found += ((gradient_of(each), each) for each in self._parameters.values())
        lasting, transfers = _Lasting([], []), self.room.transfers
        for tensor, owner in found:
            if tensor is not None and not transfers.is_moving(storage := tensor.untyped_storage()):
                place = lasting.in_ram if transfers.is_in_ram(storage) else lasting.in_vram
                place.append((tensor, owner))
        return lasting

    def _may_move(self, tensor: Tensor) -> bool:
        return self.room.transfers.may_move(tensor.untyped_storage(), 1)

    def _rebalance(self, model: Model, lasting: _Lasting, least_free_bytes: int) -> None:
        room, before, self._seen = self.room, self._seen, self._shortage()
        overflowed_bytes, self._credit_bytes = self._seen[0] - before[0], 0
        if overflowed_bytes:
            self._device.runtime.empty_cache()  # which may hold RAM in place of VRAM
            room.look_for_graphs_again()
        has_moved = False
        if self._gradients.stay:
            self._bring_back(lasting, self.room.left.in_all - self.room.margin_bytes)
        else:
            has_moved = self._move_lasting(lasting, overflowed_bytes - max(least_free_bytes, 0))
        has_adapted = has_moved or bool(overflowed_bytes and room.widen_margin(overflowed_bytes))
        if has_adapted or self._seen == before:
            model.spilled.was_short = False  # watching every operator would slow the host
        if overflowed_bytes:
            self._had_room.discard(model)

    def _move_lasting(self, lasting: _Lasting, lacking_bytes: int) -> bool:
        """Returns whether any has left. The last pass lacked that much, beside the weights."""
        in_vram, away = lasting.in_vram, self._gradients.away
        leaving = [each for each in in_vram if id(each[1]) in away and self._may_move(each[0])]
        in_vram = [each for each in in_vram if id(each[1]) not in away]
        size = sum(tensor.nbytes for tensor, _ in in_vram)
        lacking_bytes += max(0, size - self._lasting_bytes)  # the last pass had none of that
        self._passes_to_wait -= 1
        if self._passes_to_wait <= 0 or lacking_bytes > 0:
            with lock:
                running = [each for each in models_on(self._device) if each.has_trained]
                lacking_bytes += _lacking_bytes(running)
        for tensor, parameter in in_vram:
            if lacking_bytes > 0 and self._may_move(tensor):
                leaving.append((tensor, parameter))
                away.update(() if parameter is None else (id(parameter),))
                lacking_bytes, size = lacking_bytes - tensor.nbytes, size - tensor.nbytes
        self._lasting_bytes = max(size, self._lasting_bytes * (not leaving))
        if not leaving and self._passes_to_wait <= 0:
            self._bring_back(lasting, -lacking_bytes - self.room.least_margin_bytes)
        return self._move([tensor for tensor, _ in leaving], to_ram=True)

    def _bring_back(self, lasting: _Lasting, spare_bytes: int) -> None:
        returning = []
        for key in list(self._gradients.away):
            parameter = self._parameters.get(key)
            if (size := 0 if parameter is None else parameter.nbytes) <= spare_bytes:
                self._gradients.away.discard(key)
                spare_bytes -= size
        for tensor, parameter in lasting.in_ram:
            if parameter is None and tensor.nbytes <= spare_bytes:
                returning.append(tensor)
                spare_bytes -= tensor.nbytes
        self._move(returning, to_ram=False)

    def _move(self, tensors: list[Tensor], *, to_ram: bool) -> bool:
        if not (tensors and self.room.may_move()):
            return False
        self._device.wait()  # the program may have been using them on any stream
        self._device.runtime.empty_cache()  # or they would keep its large blocks apart
        moved = False
        for tensor in tensors:
            if transfer := self.room.begin(tensor, 1, to_ram=to_ram):
                moved |= self.room.transfers.finish(transfer, holders=1)
                del transfer
        self._device.runtime.empty_cache()
        self._passes_to_wait = PASSES_TO_SETTLE
        return moved

    # ---- Autograd's hooks ----

    def _enter_backward(self) -> None:
        """Its threads may overflow too, but are watched only if its caller is."""
        library = self._device.library
        library.aimdo_thread_linger()
        if not internals.is_key_included(interception.KEY):
            library.aimdo_spill_watch_thread(False)

    def after_accumulating(self, parameter: Tensor) -> None:
        if parameter.device == self._device.torch_device and not self._device.is_capturing():
            self._enter_backward()
            self._follow_gradient(parameter)

    @_alone
    def _follow_gradient(self, parameter: Tensor) -> None:
        self._gradients.after_accumulating(parameter)

    @_alone
    def pack(self, tensor: Tensor) -> object:
        self._packs += 1
        if self._packs * PASS_PER_DEPARTURES > self._packs_before:
            self._gradients.finish_departures()
        if made := remaking.remade(tensor):
            self._activations.spared_bytes += made.geometry.nbytes
            return made
        return self._activations.pack(tensor)

    @never_compiled
    def unpack(self, packed: Saved | remaking.Remade) -> Tensor:
        self._enter_backward()
        return packed.make({}) if isinstance(packed, remaking.Remade) else self._fetch(packed)

    @_alone
    def _fetch(self, saved: Saved) -> Tensor:
        return self._activations.unpack(saved)

    @_alone
    def note_cached(self, cast: Tensor) -> None:
        self._activations.note_cached(cast)


class _Hook:
    """Saving a parameter warns of a hook, unless that says it may be left out."""

    __torch_unserializable__ = True

    def __init__(self, training: Training) -> None:
        self._training = training

    @never_compiled
    def __call__(self, parameter: Tensor) -> None:
        self._training.after_accumulating(parameter)


def _lacking_bytes(models: list[Model]) -> int:
    return sum(each.placer.lacking_bytes() for each in models)


@functools.cache
def training_on(device: Device) -> Training:
    return Training(device)


def before_call(model: Model, trained: list[Tensor], inputs: list[Tensor]) -> None:
    """For a thread's outermost, with gradients on. `after_call` must follow in any case."""
    if model.device.is_capturing() or internals.transform_is_on():
        return
    # Hooks and nested inputs may need gradients too, which only a call shows.
    is_followed = model not in _frozen or any(each.requires_grad for each in (*trained, *inputs))
    _calls[threading.get_ident(), id(model)] = internals.nodes_recorded(), is_followed
    if is_followed:
        training_on(model.device).before_call(model, trained)


def after_call(model: Model) -> None:
    if _calls and (call := (threading.get_ident(), id(model))) in _calls:
        nodes, is_followed = _calls[call]
        (_frozen.add if internals.nodes_recorded() == nodes else _frozen.discard)(model)
        if is_followed:
            training_on(model.device).after_call(model)
        del _calls[call]
