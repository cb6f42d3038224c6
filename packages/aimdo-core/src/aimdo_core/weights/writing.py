"""Leases that a kernel writes to. A resident weight keeps the change until it gives way."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aimdo_core.base.errors import UsageError
from aimdo_core.base.interrupts import holding, then_always
from aimdo_core.engine.lease import Slot

from .leasing import Leases, run_leased
from .materialising import materialisation_of
from .weight import State, Weight


class _Moved(Exception):
    """A weight has lost its slot since it was leased."""


def _is_read_in_ram(weight: Weight) -> bool:
    slot = weight.segment.slot
    return weight.segment.is_oversize and not (slot and slot.is_resident())


def may_be_written_in_place(weight: Weight) -> bool:
    """Not if anything but the core knows where its bytes are."""
    model = weight.model
    if model.placer.graphs or model.device.is_capturing() or materialisation_of(weight):
        return False
    if weight.catch_up() or weight.is_exposed or weight.state is not State.ON_HOST:
        return False
    return not (weight.segment.cached or weight.is_pending or _is_read_in_ram(weight))


def fit_together(weights: list[Weight]) -> bool:
    """Whether leases of all would leave room for others under the limit."""
    return 2 * sum(each.size for each in weights) <= weights[0].model.device.limits.capacity


def run_writing(written: list[Weight], read: list[Weight], use: Callable[[Leases], Any]) -> Any:
    """`use` gets the leases of both. The first may be written in place. Returns NotImplemented if
    there is no room for them."""
    models = sorted({weight.model for weight in written}, key=id)
    locks = [weight.write_lock for weight in sorted(written, key=id)]
    slots: dict[Weight, Slot] = {}

    def write(leases: Leases) -> Any:
        if not leases and any(weight.offloaded for weight in written):
            return NotImplemented
        if any(map(_is_read_in_ram, written)):
            return NotImplemented
        for weight in written:
            slot = weight.segment.slot
            if weight not in leases or weight.shared or weight.segment.cached:
                raise UsageError(f"another thread has moved {weight.name!r} as it was written to")
            if not (slot and slot.will_write(leases[weight])):
                raise _Moved
            slots[weight] = slot
        return use(leases)

    def tell_new_slots() -> None:
        for weight, slot in slots.items():
            if weight.segment.slot is not slot:  # another thread has laid the model out meanwhile
                weight.model.invalidate(weight.segment)

    def run() -> Any:
        while True:
            for weight in written:
                weight.make_writable()
            try:
                leased = partial(run_leased, written + read, write, may_copy=True)
                return then_always(leased, tell_new_slots)
            except _Moved:
                continue

    # The model's too, or a weight might be packed meanwhile.
    return holding([*locks, *(model.lock for model in models)], run)
