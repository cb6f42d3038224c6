"""safetensors' ways to read a file without mapping it: `backend="pread"`, and `load` of its bytes.

Windows charges a copy-on-write mapping to the commit limit, so we put none in their place. The
library reads as it would have. We note where each tensor came from, so that it can be freed.
"""

import inspect
import itertools
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from aimdo_core.base.errors import CheckpointError
from aimdo_core.base.patching import Patch
from aimdo_core.checkpoint.entry import Entry
from aimdo_core.checkpoint.formats.safetensors import read_entries
from aimdo_core.memory.file import Run
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.sources.origins import Origins
from aimdo_core.torch_compat.plain_tensors import span_of

# Our own frames, safetensors', and a few of the loader's.
CALLERS_SEARCHED = 8


class _Slice:
    """For `get_slice`'s result, whose class has no name to patch it by."""

    def __init__(self, stock: Any, read: Callable[[Callable[[], Any], Any], Any]) -> None:
        self._stock, self._read = stock, read

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def __getitem__(self, index: Any) -> Any:
        return self._read(lambda: self._stock[index], index)


def _run_of(entry: Entry, index: Any = ...) -> Run | None:
    """That part of it, unless the part has gaps."""
    file, offset, size = entry.extent.file, entry.extent.offset, entry.extent.size
    if index is ...:
        return Run(file, offset, size)
    try:
        part = torch.empty(entry.shape, dtype=entry.dtype, device="meta")[index]
    except (IndexError, TypeError, ValueError):  # safetensors will say what is wrong
        return None
    begin, end = span_of(part)
    return Run(file, offset + begin, end - begin) if part.is_contiguous() and end <= size else None


def _files_that_callers_name() -> Iterator[str | os.PathLike[str]]:
    """Innermost first."""
    for frame, _ in itertools.islice(
        traceback.walk_stack(inspect.currentframe()), CALLERS_SEARCHED
    ):
        paths = [each for each in frame.f_locals.values() if isinstance(each, (str, Path))]
        yield from filter(os.path.isfile, paths)


class _Reads:
    def __init__(
        self, origins: Origins, is_loading: Callable[[], bool], before_read: Callable[[int], None]
    ) -> None:
        self._origins, self._is_loading, self._before_read = origins, is_loading, before_read
        self._thread = threading.get_ident()
        # By the id of each `safe_open`, which takes neither attributes nor weak references.
        self._open: dict[int, dict[str, Entry]] = {}

    def _entries(self, path: str | os.PathLike[str]) -> dict[str, Entry]:
        """Nothing, for a file that the library reads and we cannot."""
        with suppress(CheckpointError, OSError):
            return read_entries(self._origins.library, Path(path))
        return {}

    def _make_room(self, size: int) -> None:
        """A loader's workers may read what it opened, and it may keep a slice for later."""
        if self._is_loading() and threading.get_ident() == self._thread:
            self._before_read(size)

    def _note(self, tensor: object, run: Run | None) -> None:
        if run and run.size >= MIN_WEIGHT_BYTES and isinstance(tensor, torch.Tensor):
            storage = tensor.untyped_storage()
            if storage.nbytes() == run.size:
                self._origins.note_read(storage, run)

    def _read_one(self, entry: Entry, read: Callable[[], Any], index: Any = ...) -> Any:
        run = _run_of(entry, index)
        self._make_room(run.size if run else 0)
        self._note(tensor := read(), run)
        return tensor

    def _read_all(self, entries: dict[str, Entry], read: Callable[[], Any]) -> Any:
        self._make_room(sum(entry.extent.size for entry in entries.values()))
        tensors = read()
        for name in entries.keys() & tensors.keys():
            self._note(tensors[name], _run_of(entries[name]))
        return tensors

    # ---- safe_open ----

    def begin(self, stock: Any, handle: object, /, *args: Any, **kwargs: Any) -> None:
        stock(handle, *args, **kwargs)
        self._open.pop(id(handle), None)
        if self._is_loading() and kwargs.get("backend", "mmap") != "mmap":
            self._open[id(handle)] = self._entries(args[0] if args else kwargs["filename"])

    def end(self, stock: Any, handle: object, /, *args: Any, **kwargs: Any) -> Any:
        self._open.pop(id(handle), None)
        return stock(handle, *args, **kwargs)

    def get_tensor(self, stock: Any, handle: object, name: str) -> Any:
        entry, read = self._open.get(id(handle), {}).get(name), partial(stock, handle, name)
        return self._read_one(entry, read) if entry else read()

    def get_slice(self, stock: Any, handle: object, name: str) -> Any:
        whole, entry = stock(handle, name), self._open.get(id(handle), {}).get(name)
        return _Slice(whole, partial(self._read_one, entry)) if entry else whole

    def get_tensors(self, stock: Any, handle: object, /, *args: Any, **kwargs: Any) -> Any:
        entries, read = self._open.get(id(handle)), partial(stock, handle, *args, **kwargs)
        return self._read_all(entries, read) if entries else read()

    # ---- load(open(path, "rb").read()) ----

    def from_bytes(self, stock: Any, named: list[tuple[str, object]]) -> Any:
        """Bytes do not tell where they came from. So we guess at a file with the same tensors,
        where the alternative is to patch `open` for every library in the process."""
        names = dict(named).keys()
        for path in _files_that_callers_name() if self._is_loading() else ():
            if (entries := self._entries(path)).keys() == names:
                return self._read_all(entries, partial(stock, named))
        return stock(named)


def loader_patches(
    origins: Origins, is_loading: Callable[[], bool], before_read: Callable[[int], None]
) -> list[Patch]:
    """Libraries import `safe_open` and `load` by name, so we patch what those call."""
    reads = _Reads(origins, is_loading, before_read)
    return [
        Patch("safetensors:safe_open.__init__", reads.begin),
        Patch("safetensors:safe_open.__exit__", reads.end),
        Patch("safetensors:safe_open.get_tensor", reads.get_tensor),
        Patch("safetensors:safe_open.get_slice", reads.get_slice),
        Patch("safetensors:safe_open.get_tensors", reads.get_tensors),
        Patch("safetensors.torch:_view2torch", reads.from_bytes),
    ]
