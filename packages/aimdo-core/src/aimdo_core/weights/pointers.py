"""The leases behind raw pointers, through which a kernel may also write."""

import threading
import weakref
from collections.abc import Container

import torch

from aimdo_core.backend.native import Access
from aimdo_core.engine.held_leases import Leases, end_with_thread
from aimdo_core.engine.lease import Lease
from aimdo_core.memory.watch import Watch
from aimdo_core.torch_compat.plain_tensors import bytes_at

from .leasing import abandon_thread, lease_all
from .materialising import materialisation_of
from .shared_storage import SharedStorage
from .weight import Weight

# One kernel is taken to need no more raw pointers than this.
KERNEL_WEIGHTS = 8


class _Launch(threading.local):
    only_read: Container[Weight] = ()


launch = _Launch()  # what is known of the kernel that this thread is launching


class _Pointer:
    def __init__(self, weight: Weight, lease: Lease) -> None:
        self._weight, self._lease, self.address = weakref.ref(weight), lease, lease.address
        self._keeps_shared = lease.storage[:] if isinstance(lease, SharedStorage) else None
        self.watch: Watch | None = None

    def watch_for_writes(self, weight: Weight) -> None:
        device = weight.model.device
        if self._keeps_shared is not None or (self.watch and self.watch.is_on):
            return
        if device.is_capturing():
            if weight.raw.has_written:
                weight.refuse_capture("write to")
            return
        memory = bytes_at(self.address, weight.size, device.torch_device)
        lease = self._lease  # which keeps the memory
        self.watch = Watch(device, memory, lambda: lease)
        end_with_thread(device, self.watch)
        weight.add_watch(self.watch)

    def release(self) -> None:
        try:
            if self.watch:
                self.watch.end()
        finally:
            if not (self.watch and self.watch.is_on):  # or `abandon_thread` ends both
                self._lease.release()
        if self.watch and (weight := self._weight()):
            weight.notice_raw_writes_if_free()


def _release_oldest(leases: Leases) -> None:
    leases.pop(next(iter(leases))).release()


def _held_bytes(held: Leases) -> int:
    """A watch takes as much again."""
    return sum(each.size * (1 + bool(getattr(held[each], "watch", None))) for each in held)


def _point_to(weight: Weight, held: Leases) -> _Pointer | None:
    while not (lease := weight.try_lease(Access.HOME)) and held:
        _release_oldest(held)
    if not lease and weight.segment.is_oversize and weight.offloaded:
        _memory, lease = weight.hand_over(), weight.shared  # shared for as long as that is held
    lease = lease or lease_all([weight], Access.HOME).get(weight)
    pointer = held.pop(weight.segment, None)
    if lease and isinstance(pointer, _Pointer) and pointer.address == lease.address:
        lease.release()
    else:
        if pointer:
            pointer.release()
        pointer = _Pointer(weight, lease) if lease else None
    if pointer:
        held[weight.segment] = pointer
    return pointer


def address_of(weight: Weight, *, may_be_cache: bool) -> int | None:
    """For `data_ptr`. None if the weight is no longer offloaded."""
    real, may_write = materialisation_of(weight), weight not in launch.only_read
    if real and may_write and not real.is_on_device:  # its cache would miss a write
        real.close()
    elif real and may_write and real.in_call and may_be_cache and not weight.shared:
        real.keep()  # a kernel may write to it only now and then
    if real := materialisation_of(weight):
        return real.pointer(may_write=may_write)
    weight.model.make_addressable()
    return lasting_address(weight)


def lasting_address(weight: Weight) -> int | None:
    """Nothing tells us when a kernel with that pointer has been launched. So a thread's leases last
    until its call of the model ends, or until it needs the room for later ones."""
    model = weight.model
    device, held = model.device, model.placer.pointers.open_own()
    try:
        # Pinned weights cannot give way to torch, so they may take only half of the room.
        # Outside a call they get none, since no call's end is coming to release them.
        room = 0
        if model.calls and len(held) > KERNEL_WEIGHTS:
            room = (device.info().held_bytes + device.spare_bytes()) // 2
        while len(held) > KERNEL_WEIGHTS and _held_bytes(held) > room:
            _release_oldest(held)
        pointer = _point_to(weight, held)
        while pointer and weight not in launch.only_read:
            try:
                pointer.watch_for_writes(weight)
                break
            except torch.OutOfMemoryError:
                if len(held) == 1:
                    raise
                _release_oldest(held)
        return pointer.address if pointer else None
    except (KeyboardInterrupt, SystemExit):
        held.clear()
        abandon_thread(device)
        raise
    finally:
        model.placer.pointers.keep_own(held)
