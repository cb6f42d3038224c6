"""Real memory behind a weight's tensors, for code that takes their pointers in C++.

Quantised layers hand their buffers and their own kinds of parameter to extensions, below any
dispatch. So such a weight is materialised once it is taken from its layer, until that call ends.

An extension may also write through the pointer, or keep it. So it gets an ordinary copy, which
shows whether a pointer was taken, and can stay.
"""

from __future__ import annotations

import threading
from collections.abc import Container
from typing import Any, Protocol

import torch

from aimdo_core.base.errors import warn_once
from aimdo_core.base.interrupts import then_always
from aimdo_core.engine.lease import Lease
from aimdo_core.experts.locked_copy import LockedCopy
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import bytes_at, bytes_of, same_bytes, storage_at

from .shared_storage import SharedStorage
from .weight import Weight

# Enough for a fused kernel over three quantised layers, with their scales.
HELD_PER_LARGEST = 4


class Materialisable(Protocol):
    def _set_memory(self, memory: torch.Tensor | None) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.materialised: dict[Weight, Materialisation] = {}  # the oldest first
        self.layers: list[Any] = []  # whose calls it is in


this_thread = _Thread()
# By the id of a tensor, which only one thread can materialise at a time.
_attached: dict[int, Materialisation] = {}


def is_in_a_call(weight: Weight) -> bool:
    return bool(this_thread.layers) or threading.get_ident() in weight.model.calls


class Materialisation:
    """One thread's. In a call it also serves the weight's operators, as their lease."""

    def __init__(self, weight: Weight, lease: Lease | None, *, hold: bool, copy: bool) -> None:
        """It gives the lease back at once, unless it is to `hold` it."""
        self.weight, self.lease = weight, lease
        self.in_call, self.stream = is_in_a_call(weight), weight.model.device.current_stream()
        self._tensors: list[Materialisable] = []
        # Or else it is a routed weight's RAM, which only a kernel with its pointer should read.
        self.is_on_device = copy or not isinstance(lease, LockedCopy)
        self._is_copy, self._pointer_given = copy, False
        with internals.inference_mode(False), internals.without_python_dispatch():
            if isinstance(lease, SharedStorage):
                memory = bytes_of(lease.storage)
            elif lease:
                device = weight.model.device.torch_device
                memory = bytes_at(lease.address, weight.size, device)
                memory = memory.clone() if copy else memory
            else:
                memory = bytes_of(weight.temporary_copy())
            self.address = memory.data_ptr()
            # Once this is its only holder, asking for a writable pointer just clears the mark.
            self._memory = internals.lazy_clone(memory) if copy else memory
        if lease and not hold:
            self.lease = None
            lease.release()
        this_thread.materialised[weight] = self

    def attach(self, tensor: Materialisable) -> bool:
        """False if another thread does."""
        self._tensors.append(tensor)
        if _attached.setdefault(id(tensor), self) is not self:
            self._tensors.pop()
            return False
        tensor._set_memory(self._memory)
        return True

    def pointer(self, *, may_write: bool) -> int:
        """For Python code, such as a Triton launch, which does not keep it."""
        self._pointer_given |= may_write
        return self.address

    def release(self) -> None:
        pass

    def keep(self) -> None:
        """Makes the weight an ordinary tensor on the device, for good."""
        weight, tensors = self.weight, self._tensors
        memory = self._memory if self._is_copy else self._memory.clone()
        weight.keep_on_device(memory.untyped_storage())
        self.close()
        lasting = Materialisation(weight, weight.shared, hold=True, copy=False)
        for tensor in tensors:
            lasting.attach(tensor)

    def close(self) -> None:
        then_always(self._keep_if_written, self._end)

    def _keep_if_written(self) -> None:
        weight = self.weight
        if self._is_copy and weight.kept is None and self._may_be_written_or_kept():
            weight.keep_on_device(self._memory.untyped_storage())
            warn_once(
                "some buffers or quantised weights stay on the device, because native code "
                "has their addresses: aimdo.stats(model).kept_names has them"
            )

    def _end(self) -> None:
        for tensor in self._tensors:
            if _attached.get(id(tensor)) is self:
                if getattr(tensor, "_weight", None):  # or it has become an ordinary one
                    tensor._set_memory(None)
                del _attached[id(tensor)]
        if this_thread.materialised.get(self.weight) is self:
            del this_thread.materialised[self.weight]
        lease, self.lease = self.lease, None
        if lease:
            lease.release()

    def _may_be_written_or_kept(self) -> bool:
        weight, memory = self.weight, self._memory
        device, is_writable = weight.model.device, not internals.is_copy_on_write(memory)
        if not (is_writable or self._pointer_given):
            return False
        # One that is taken in the layer's first call, or outside its own, is probably being kept.
        if is_writable and not (self.lease and weight.tried):
            return True
        weight.refuse_capture("check a pointer to")
        device.wait()  # the writer may be on any stream
        with internals.without_python_dispatch():
            if not self.lease:
                return not same_bytes(memory.cpu(), weight.read())
            leased = storage_at(self.lease.address, weight.size, device.torch_device)
            return not same_bytes(memory, bytes_of(leased))


def materialisation_of(weight: Weight) -> Materialisation | None:
    """This thread's."""
    return this_thread.materialised.get(weight)


def any_materialised() -> bool:
    return bool(this_thread.materialised)


def for_operators(weight: Weight) -> Materialisation | None:
    """The same, if it can serve an operator as its lease."""
    real = this_thread.materialised.get(weight)
    if not (real and real.in_call and real.is_on_device) or weight.shared:
        return None
    return real if real.stream == weight.model.device.current_stream() else None


def make_room_for(weight: Weight) -> None:
    """Closes the oldest, since one layer may go through all the weights of a model."""
    materialised = this_thread.materialised
    while materialised:
        sizes = [weight.size, *(each.size for each in materialised)]
        if sum(sizes) <= HELD_PER_LARGEST * max(sizes):
            return
        next(iter(materialised.values())).close()


def close_materialised(sparing: Container[Materialisation] = ()) -> None:
    """This thread's."""
    for real in [each for each in this_thread.materialised.values() if each not in sparing]:
        real.close()


def close_outside_layers() -> None:
    if this_thread.materialised and not this_thread.layers:
        close_materialised()


def give_up_leases() -> None:
    """The operators of this thread's layers then take their own."""
    for real in [each for each in this_thread.materialised.values() if each.lease]:
        real.close()
