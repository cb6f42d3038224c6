"""A stack that is page-locked where it lies in its files, so that RAM holds it only once."""

import ctypes
import weakref
from bisect import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import accumulate

import torch

from aimdo_core.backend import native
from aimdo_core.base import background
from aimdo_core.base.sizes import KIB
from aimdo_core.device.device import Device
from aimdo_core.device.workspaces import allocating
from aimdo_core.memory.file import Run, Safety
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.parts import runs_of
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .locked import Locked
from .reference import Kernels
from .table import TILE_ALIGNMENT, TILE_BYTES, list_tiles

# Each run locks up to a quarter of this beside its own bytes.
LEAST_MEAN_RUN_BYTES = 256 * KIB
# Each is a mapping. Linux allows a process about 65,000, of which views may take half.
MOST_RUNS = 24576


class _Pages:
    """What must last until the device has done."""

    def __init__(self, device: Device, runs: Sequence[Run]) -> None:
        self.device, self.runs = device, runs
        self.locked = (native.LockedRun * len(runs))()
        self.table: torch.Tensor | None = None

    def lock(self, index: int) -> None:
        (file, offset, size), device = self.runs[index], self.device
        locked = ctypes.byref(self.locked[index])
        device.library.aimdo_locked_run_create(device.handle, file.handle, offset, size, locked)

    def free(self) -> None:
        device = self.device
        device.library.call("locked_runs_free", device.handle, self.locked, len(self.runs))


class LockedFile(Locked):
    def __init__(self, device: Device, runs: Sequence[Run]) -> None:
        self._pages = _Pages(device, runs)
        background.after_collection(self, self._pages.free)
        self.run_count = len(runs)
        self._begins = list(accumulate((run.size for run in runs), initial=0))
        # No writer can reach a copy. One that is made from now on ends this lock's service.
        self._files = [f for f in {run.file for run in runs} if f.safety != Safety.COPIED]
        ask = device.library.aimdo_file_may_be_read_in_place
        self._asks = [partial(ask, file.handle, device.handle) for file in self._files]

    def lock(self, workers: Executor) -> bool:
        pages = self._pages
        pages.lock(0)  # alone, since a file system that refuses one refuses all
        if pages.locked[0].on_device:
            list(workers.map(pages.lock, range(1, len(pages.runs))))
        self.size = sum(each.locked_bytes for each in pages.locked)
        return all(each.on_device for each in pages.locked)

    @in_plain_mode
    def show_to_kernels(self, slices: int, home: torch.device) -> None:
        pages, (*begins, size) = self._pages, self._begins
        addresses = [each.on_device for each in pages.locked]
        pages.table = list_tiles(begins, addresses, slices, size // slices).to(home)
        self.address = -pages.table.data_ptr()

    def pieces(self, begin: int, size: int) -> Iterator[tuple[int, int]]:
        begins, end = self._begins, begin + size
        for index in range(bisect(begins, begin) - 1, bisect(begins, end - 1)):
            first, last = max(begin, begins[index]), min(end, begins[index + 1])
            yield self._pages.locked[index].address + first - begins[index], last - first

    def may_be_read(self, *, queued: bool = False) -> bool:
        for ask in self._asks:
            if not ask(queued):
                self.in_service = False
        return self.in_service

    def was_read_in_time(self) -> bool:
        return all(file.is_unchanged() and file.safety != Safety.COPIED for file in self._files)


_in_use = weakref.WeakValueDictionary[int, LockedFile]()


def _lie_well(runs: Sequence[Run], row_bytes: int) -> bool:
    """Each tile must be in one run. Without notice of writers, every layer would have to wait for
    the device, to see whether one had come."""
    *begins, size = accumulate((run.size for run in runs), initial=0)
    others = filter(None, (each() for each in _in_use.valuerefs()))  # which no thread disturbs
    return (
        size >= LEAST_MEAN_RUN_BYTES * len(runs)
        and len(runs) + sum(each.run_count for each in others) <= MOST_RUNS
        and not any(begin % row_bytes % TILE_BYTES for begin in begins)
        and not any(run.offset % TILE_ALIGNMENT for run in runs)
        and all(file.safety != Safety.UNGUARDED for file in {run.file for run in runs})
    )


def lock_file(kernels: Kernels, source: Source, slices: int, workers: Executor) -> Locked | None:
    """None if it is in no file, if that does not suit, or if anything refuses."""
    device, size = kernels.device, source.stored_bytes
    stored = source.stored if isinstance(source, Derived) else source
    if not isinstance(stored, Extent) or allocating.in_graph_pool:
        return None
    runs = runs_of(stored)
    if not (device.can_lock_copy(size) and _lie_well(runs, size // slices)):
        return None
    locked = LockedFile(device, runs)
    if not (locked.lock(workers) and locked.may_be_read(queued=True)):
        del locked
        background.catch_up()  # which gives its room to a copy
        return None
    locked.show_to_kernels(slices, kernels.table_device)
    _in_use[id(locked)] = locked
    return locked
