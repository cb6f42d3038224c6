"""A weight's bytes for code that saves them. It only reads, so the weight stays as it is."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from aimdo_core.base.errors import ExhaustedError
from aimdo_core.base.interrupts import then_always
from aimdo_core.base.sizes import format_size
from aimdo_core.memory.file import Safety
from aimdo_core.memory.file_view import FileView
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.parts import cut, runs_of
from aimdo_core.torch_compat.internals import inference_mode
from aimdo_core.torch_compat.plain_tensors import bytes_of

from .weight import Weight

Result = TypeVar("Result")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.may_view = False
        self.viewed = weakref.WeakSet[Extent]()


_thread = _Thread()
_copies = weakref.WeakKeyDictionary[object, weakref.ref[torch.UntypedStorage]]()


def with_views(action: Callable[[], Result]) -> Result:
    """For a saver that holds all its tensors at once. `check_views` must follow its reading."""
    before = _thread.may_view

    def run() -> Result:
        _thread.may_view = True
        return action()

    return then_always(run, lambda: setattr(_thread, "may_view", before))


def check_views() -> None:
    """Reading a view is not checked, and notice of a writer may have come too late."""
    while _thread.viewed:
        _thread.viewed.pop().check_unchanged()


def one_copy(owner: object, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Of bytes that never change, for as long as anybody holds a part of it."""
    if (storage := _copies[owner]() if owner in _copies else None) is None:
        storage = make().untyped_storage()
        _copies[owner] = weakref.ref(storage)
    with inference_mode(False):
        return bytes_of(storage)


def _view(extent: Extent, begin: int, end: int) -> FileView | None:
    """One expert of a joined stack is a single run too."""
    run, *others = cut(runs_of(extent), begin, end)
    has_notice = run.file.safety != Safety.UNGUARDED and run.file.opened_by == os.getpid()
    if others or not (_thread.may_view and has_notice):
        return None
    extent.check_unchanged()  # or reading the view might end the process
    _thread.viewed.add(extent)
    return FileView.of(run)


def _check_room(weight: Weight, size: int) -> None:
    if not weight.model.device.system_has_ram_for(size):
        raise ExhaustedError(
            f"no RAM for {format_size(size)} of {weight.name!r}, beside the rest of the file that "
            "is being saved: save in smaller shards, as with max_shard_size='2GB'"
        )


def bytes_to_save(weight: Weight, begin: int, end: int) -> torch.Tensor:
    """On the host, and only to be read."""
    weight.notice_raw_writes()
    source = weight.source
    if weight.shared or weight.is_in_ram:
        return weight.read()[begin:end]
    if isinstance(extent := source.original, Extent):
        if view := _view(extent, begin, end):
            return view.bytes()
        _check_room(weight, end - begin)
        return extent.read_rows([begin], end - begin)[0]

    def read() -> torch.Tensor:
        _check_room(weight, source.size)
        return source.read()

    # A stack of experts is saved slice by slice, and is computed only once.
    return one_copy(source, read)[begin:end]
