"""Gives the program a weight's bytes on the host as a storage, which it may write to unnoticed."""

import os
import sys
import weakref

import torch

from aimdo_core.memory.watch import Watch
from aimdo_core.torch_compat.internals import compile_context
from aimdo_core.torch_compat.plain_tensors import bytes_of

from .saving import bytes_to_save
from .weight import Recent, Weight

_copied = Recent(Weight.notice_raw_writes_if_free)
_viewed = weakref.WeakSet[Weight]()  # whose view of a file may be written to
_saved = weakref.WeakKeyDictionary[Weight, weakref.ref[torch.UntypedStorage]]()
_traced = weakref.WeakKeyDictionary[Weight, torch.UntypedStorage]()


def _before_fork() -> None:
    """A child gets no notice of writers, so it must inherit no storage that views a file."""
    while _viewed:
        _viewed.pop().notice_raw_writes_if_free()


if sys.platform == "linux":
    os.register_at_fork(before=_before_fork)


def _detached_storage(host: torch.Tensor) -> torch.UntypedStorage:
    """A slice, so that moving it to shared memory or resizing it cannot free ours."""
    return host.untyped_storage()[:]  # type: ignore[no-any-return]


def storage_to_save(weight: Weight) -> torch.UntypedStorage:
    """For pickling, which only reads it. Tied tensors get the same one."""
    storage = _saved[weight]() if weight in _saved else None
    values = bytes_to_save(weight, 0, weight.size)
    # Each reading of a file or of shared memory is another copy.
    if storage is None or not (
        storage.data_ptr() == values.data_ptr() or torch.equal(bytes_of(storage), values)
    ):
        storage = _detached_storage(values)
        _saved[weight] = weakref.ref(storage)
    return storage


def storage_of(weight: Weight) -> torch.UntypedStorage:
    """What `untyped_storage` gives. Libraries tell tied weights by it, so that takes no RAM."""
    if compile_context():  # which keeps what it is given, but wants only a size and an identity
        return _traced.setdefault(weight, torch.UntypedStorage(weight.size, device="meta"))  # type: ignore[no-untyped-call]
    weight.try_to_unshare()
    if weight.shared:
        return weight.shared.storage[:]  # type: ignore[no-any-return]
    with weight.write_lock, weight.model.lock:
        if (view := weight.raw.export_view(weight.source)) is None:
            return export_storage(weight)
        _viewed.add(weight)
        return _export(weight, view)


def export_storage(weight: Weight) -> torch.UntypedStorage:
    weight.try_to_unshare()
    if weight.shared:
        values = weight.read()
        is_itself = values.data_ptr() == weight.shared.address
        return _detached_storage(values) if is_itself else export_copy(weight, values)
    with weight.write_lock, weight.model.lock:  # or it might be packed before that is known
        host = weight.load().host
        weight.model.invalidate(weight.segment)
        weight.raw.was_exported = True
        return _export(weight, host)


def export_copy(weight: Weight, values: torch.Tensor) -> torch.UntypedStorage:
    """Of its bytes. What is written there reaches the weight."""
    _copied.add(weight)
    storage = _detached_storage(values)
    weight.add_watch(Watch(weight.model.device, values, weakref.ref(storage)))
    return storage


def _export(weight: Weight, host: torch.Tensor) -> torch.UntypedStorage:
    exported, key = weight.model.exported, id(weight.segment)
    storage = exported.get(key)
    if storage is None or storage.data_ptr() != host.data_ptr():
        storage = exported[key] = _detached_storage(host)
    weight.expose()
    return storage
