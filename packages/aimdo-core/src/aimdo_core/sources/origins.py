"""Where in which files the bytes of a loader's tensors came from.

A tensor may be a view of a mapped file, or a copy of such views. What is noted of copies is only a
hint: the loader may have changed them since. So bytes are compared before a file stands for them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError
from aimdo_core.base.sizes import MIB
from aimdo_core.memory.file import File, JoinedFile, Run
from aimdo_core.torch_compat.plain_tensors import bytes_of, host_bytes_at, span_of

from .address_space import MappedRange, mapped_ranges, range_of, unwritten_ranges
from .extent import Extent
from .ram import ALIGNMENT
from .windows_views import guess_range

# Small enough to stay in the processor's cache.
COMPARED_BYTES = MIB
SAMPLE_BYTES = 64


def cut(runs: Sequence[Run], begin: int, end: int) -> list[Run]:
    """Those bytes of them all, end to end."""
    pieces, at = [], 0
    for file, offset, size in runs:
        first, last = max(begin, at), min(end, at + size)
        if first < last:
            pieces.append(Run(file, offset + first - at, last - first))
        at += size
    return pieces


def _merged(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        last = merged[-1] if merged else None
        if last and last.file is run.file and last.offset + last.size == run.offset:
            merged[-1] = last._replace(size=last.size + run.size)
        else:
            merged.append(run)
    return merged


def _extent(name: str, runs: Sequence[Run], misalignment: int = 0) -> Extent:
    if len(runs) == 1:
        return Extent(runs[0].file, name, runs[0].offset, runs[0].size, misalignment)
    joined = JoinedFile(runs)
    return Extent(joined, name, 0, joined.size)


def _holds(extent: Extent, values: torch.Tensor) -> bool:
    """Whether it begins with those bytes."""
    try:
        for at in range(0, len(values), COMPARED_BYTES):
            ours = values[at : at + COMPARED_BYTES].to("cpu", copy=True)
            theirs = extent.read_rows([at], len(ours))[0]
            wide = torch.int64 if len(ours) % 8 == 0 else torch.uint8
            if not torch.equal(ours.view(wide), theirs.view(wide)):
                return False
    except CheckpointError:
        return False
    return True


class _View:
    """A copy-on-write mapping of ours, each byte of which is handed out once."""

    def __init__(self, library: Library, path: Path, original: File) -> None:
        self.original, self.file = original, File(library, path)
        self.address: int = library.aimdo_file_view(self.file.handle) or 0
        self.file.spare_handle()
        self.taken: list[range] = []

    def is_free(self, run: Run) -> bool:
        clash = (
            run.offset < each.stop and each.start < run.offset + run.size for each in self.taken
        )
        return self.original is run.file and not any(clash)


class Origins:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._files: weakref.WeakValueDictionary[object, File] = weakref.WeakValueDictionary()
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, list[Run]] = (
            weakref.WeakKeyDictionary()
        )
        self._views: weakref.WeakSet[_View] = weakref.WeakSet()
        self._ranges: list[MappedRange] = []
        self._unwritten: list[range] = []

    def file_at(self, path: Path) -> File | None:
        try:
            status = path.stat()
            identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
            if not (file := self._files.get(identity)):
                file = self._files[identity] = File(self._library, path)
                file.spare_handle()
        except OSError:
            return None
        return file

    # ---- While a loader runs ----

    def runs_of(self, tensor: torch.Tensor) -> list[Run] | None:
        """A guess, for a contiguous tensor."""
        storage = tensor.untyped_storage()
        runs = self._copies.get(storage) or self._in_our_views(storage)
        if not runs and storage.device.type == "cpu" and not storage.resizable():
            runs = self._mapped(storage)
            if not (runs and _holds(_extent("", runs), bytes_of(storage)[:SAMPLE_BYTES])):
                self._ranges = mapped_ranges()  # which is too slow to do for each
                runs = self._mapped(storage)
        return cut(runs, *span_of(tensor)) if runs else None

    def note_copy(self, storage: torch.UntypedStorage, runs: Iterable[Run]) -> None:
        self._copies[storage] = _merged(runs)

    def is_copy(self, storage: torch.UntypedStorage) -> bool:
        """In memory of its own."""
        return storage in self._copies

    def free_copy(self, run: Run) -> torch.Tensor | None:
        """Those bytes, as a copy that takes no RAM until it is written to."""
        view = next((each for each in self._views if each.is_free(run)), None)
        if not view:
            if self.file_at(run.file.path) is not run.file:
                return None
            view = _View(self._library, run.file.path, run.file)
        if not view.address or run.offset + run.size > view.file.size:
            return None
        self._views.add(view)
        view.taken.append(range(run.offset, run.offset + run.size))
        return host_bytes_at(view.address + run.offset, run.size, view)

    def free_instead(self, storage: torch.UntypedStorage) -> torch.Tensor | None:
        """A free copy with the same bytes, for a copy in RAM of one run."""
        runs = self._copies[storage]
        if storage.device.type != "cpu" or len(runs) > 1:
            return None
        return self.free_copy(runs[0]) if _holds(_extent("", runs), bytes_of(storage)) else None

    # ---- Afterwards ----

    def survey(self) -> None:
        """Until `forget_survey`, no mapping may be written to. Views then need no comparing."""
        self._ranges, self._unwritten = mapped_ranges(), unwritten_ranges()

    def forget_survey(self) -> None:
        self._unwritten = []

    def extent_of(
        self, name: str, storage: torch.UntypedStorage, begin: int, end: int
    ) -> Extent | None:
        """One that holds the very bytes that the storage does there."""
        values, misalignment = bytes_of(storage)[begin:end], 0
        runs = self._copies.get(storage) or self._in_our_views(storage)
        if not runs and (runs := self._mapped(storage)):
            misalignment = values.data_ptr() % ALIGNMENT
        if not runs:
            return None
        extent = _extent(name, cut(runs, begin, end), misalignment)
        if self._is_unwritten(storage) or _holds(extent, values):
            return extent
        self._copies.pop(storage, None)
        return None

    def _is_unwritten(self, storage: torch.UntypedStorage) -> bool:
        if storage in self._copies:
            return False
        first, last = storage.data_ptr(), storage.data_ptr() + storage.nbytes() - 1
        return any(first in each and last in each for each in self._unwritten)

    def _in_our_views(self, storage: torch.UntypedStorage) -> list[Run] | None:
        for view in self._views if storage.device.type == "cpu" else ():
            if 0 <= (offset := storage.data_ptr() - view.address) < view.file.size:
                return [Run(view.original, offset, storage.nbytes())]
        return None

    def _mapped(self, storage: torch.UntypedStorage) -> list[Run] | None:
        found = range_of(storage, self._ranges) or guess_range(storage)
        if not found or found.shared_and_writable or not (file := self.file_at(found.path)):
            return None
        offset = found.offset + storage.data_ptr() - found.begin
        fits = offset + storage.nbytes() <= file.size
        return [Run(file, offset, storage.nbytes())] if fits else None
