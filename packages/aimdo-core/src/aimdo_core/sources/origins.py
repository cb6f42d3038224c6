"""Where in which files the bytes of a loader's tensors came from.

A tensor may be a view of a mapped file, or a copy: of such views, or of what was read from a file.
What is noted of copies is only a hint: the loader may have changed them since. So bytes are
compared before a file stands for them.
"""

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError
from aimdo_core.memory.file import File, Run, Safety, open_shared
from aimdo_core.memory.file_view import FileView, view_behind
from aimdo_core.torch_compat.plain_tensors import bytes_of, same_bytes, span_of

from .address_space import AddressSpace, MappedRange
from .extent import Extent
from .parts import cut, extent_over, merged_runs
from .ram import ALIGNMENT
from .source import Source
from .windows_views import guess_range

SAMPLE_BYTES = 64


class Origins:
    def __init__(self, library: Library) -> None:
        self.library = library
        # By what holds the copy: a storage, or the weight that has taken its place.
        self._copies = weakref.WeakKeyDictionary[object, list[Run]]()
        self._sources = weakref.WeakKeyDictionary[object, Source]()  # the same, if it is no copy
        self._unmapped = weakref.WeakSet[File]()  # that the loader chose not to map
        self.casts: dict[torch.dtype, torch.dtype] = {}  # of files' bytes: to what, and from what
        self.views = weakref.WeakSet[FileView]()  # that the loader was given
        self._space = AddressSpace()
        self._is_at_rest = False
        self._latest: MappedRange | None = None

    def file_at(self, path: Path) -> File | None:
        try:
            return open_shared(self.library, path)
        except OSError:
            return None

    # ---- While a loader runs ----

    def runs_of(self, tensor: torch.Tensor) -> list[Run] | None:
        """A guess, for a contiguous tensor."""
        storage = tensor.untyped_storage()
        runs = self._known(storage)
        if not runs and storage.device.type == "cpu" and not storage.resizable():
            runs = self._checked(storage, self._latest) or self._checked(
                storage, self._find(storage)
            )
            if not runs:
                self._space = AddressSpace()  # which is too slow to read for each
                runs = self._runs_in(storage, self._find(storage))
        return cut(runs, *span_of(tensor)) if runs else None

    def note_mapping(self, storage: torch.UntypedStorage, path: str | os.PathLike[str]) -> None:
        """Of a whole file. A loader that maps one at a time then needs no list of them all."""
        begin = storage.data_ptr()
        self._latest = MappedRange(begin, begin + storage.nbytes(), 0, os.fsencode(path), False)

    def _checked(
        self, storage: torch.UntypedStorage, found: MappedRange | None
    ) -> list[Run] | None:
        is_inside = found and found.begin <= storage.data_ptr() < found.end
        runs = self._runs_in(storage, found) if is_inside else None
        return (
            runs if runs and extent_over("", runs).holds(bytes_of(storage)[:SAMPLE_BYTES]) else None
        )

    def extent_now(self, tensor: torch.Tensor) -> Extent | None:
        """No guess. Where the system can tell that a mapping is unwritten, nothing is read."""
        storage, (begin, end) = tensor.untyped_storage(), span_of(tensor)
        if self._known(storage):
            extent = self.extent_of("a weight", storage, begin, end)
            return extent and replace(extent, misalignment=0)
        if storage.resizable():
            return None
        if not ((found := self._space.range_of(storage)) and found.is_still_there()):
            self._space = AddressSpace()
            found = self._space.range_of(storage)
        runs = self._checked(storage, found) if found else self.runs_of(bytes_of(storage))
        if not runs:
            return None
        extent, values = (
            extent_over("a weight", cut(runs, begin, end)),
            bytes_of(storage)[begin:end],
        )
        is_unwritten = found and not self.library.aimdo_may_be_written(
            values.data_ptr(), end - begin
        )
        return extent if is_unwritten or extent.holds(values) else None

    def file_behind(self, tensor: torch.Tensor) -> File | None:
        """No guess, and slow."""
        storage = tensor.untyped_storage()
        found = AddressSpace().range_of(storage) or guess_range(storage)
        return self.file_at(found.path) if found else None

    def note_copy(self, holder: object, runs: Iterable[Run]) -> None:
        self._copies[holder] = merged_runs(runs)

    def note_source(self, holder: object, source: Source) -> None:
        self._sources[holder] = source

    def note_read(self, storage: torch.UntypedStorage, run: Run) -> None:
        """In place of mapping that file. The loader has a reason, so it gets no views of it."""
        self._unmapped.add(run.file)
        self.note_copy(storage, [run])

    def runs_noted(self, holder: object, begin: int, end: int) -> list[Run]:
        return cut(self._copies.get(holder, ()), begin, end)

    def is_copy(self, storage: torch.UntypedStorage) -> bool:
        """In memory of its own."""
        return storage in self._copies

    def free_copy(self, run: Run) -> torch.Tensor | None:
        """Those bytes, as a copy that takes no RAM until it is written to.

        A loader may have another program replace the file. With no notice of that, it gets one
        only if it could not have read the file into RAM."""
        if run.file.safety == Safety.UNGUARDED and run.file.fits_in_ram():
            return None
        if run.file in self._unmapped or not (view := FileView.of(run)):
            return None
        self.views.add(view)
        return view.bytes()

    def copy_of(self, run: Run) -> torch.Tensor:
        """The same if it can be, and otherwise in RAM."""
        if (values := self.free_copy(run)) is None:
            values = extent_over("a tensor", [run]).read()
            self.note_copy(values.untyped_storage(), [run])
        return values

    def free_instead(self, storage: torch.UntypedStorage) -> torch.Tensor | None:
        """A free copy with the same bytes, for a copy in RAM of one run."""
        runs = self._copies[storage]
        free = self.free_copy(runs[0]) if storage.device.type == "cpu" and not runs[1:] else None
        return free if free is not None and extent_over("", runs).holds(bytes_of(storage)) else None

    # ---- Afterwards ----

    def survey(self) -> None:
        """Until `forget_survey`, no mapping may be written to. Views then need no comparing."""
        self._space, self._is_at_rest = AddressSpace(), True

    def forget_survey(self) -> None:
        self._is_at_rest = False

    def is_mapped(self, storage: torch.UntypedStorage) -> bool:
        return bool(view_behind(storage) or self._space.range_of(storage))

    def extent_of(
        self, name: str, storage: torch.UntypedStorage, begin: int, end: int
    ) -> Extent | None:
        """One that holds the very bytes that the storage does there."""
        runs, misalignment = self._known(storage), 0
        if not runs and (runs := self._runs_in(storage, self._find(storage))):
            misalignment = (storage.data_ptr() + begin) % ALIGNMENT
        if not runs:
            return None
        extent = extent_over(name, cut(runs, begin, end), misalignment)
        if self._is_unwritten(storage) or extent.holds(bytes_of(storage)[begin:end]):
            return extent
        self._copies.pop(storage, None)
        return None

    def source_holding(self, name: str, holder: object, values: torch.Tensor) -> Source | None:
        """The same, for a copy that has those bytes now."""
        if source := self._sources.pop(holder, None):
            with suppress(CheckpointError):
                if same_bytes(source.read(), values):
                    return self._sources.setdefault(holder, source)
        runs = self._copies.get(holder)
        if runs and (extent := extent_over(name, runs)).holds(values):
            return extent
        self._copies.pop(holder, None)
        return None

    def _is_unwritten(self, storage: torch.UntypedStorage) -> bool:
        if storage in self._copies:
            return False
        if view := view_behind(storage):
            return view.is_unwritten()
        return self._is_at_rest and self._space.is_unwritten(storage)

    def _known(self, storage: torch.UntypedStorage) -> list[Run] | None:
        if runs := self._copies.get(storage):
            return runs
        view = view_behind(storage)
        return [view.run._replace(size=storage.nbytes())] if view else None

    def _find(self, storage: torch.UntypedStorage) -> MappedRange | None:
        return self._space.range_of(storage) or guess_range(storage)

    def _runs_in(
        self, storage: torch.UntypedStorage, found: MappedRange | None
    ) -> list[Run] | None:
        if not found or found.shared_and_writable or not (file := self.file_at(found.path)):
            return None
        offset = found.offset + storage.data_ptr() - found.begin
        if offset + storage.nbytes() > file.size:
            if self._is_at_rest and self._space.range_of(storage):  # or reading it would crash
                raise CheckpointError(
                    f"{file.path} has shrunk since the model was loaded from it: load it again"
                )
            return None
        return [Run(file, offset, storage.nbytes())]
