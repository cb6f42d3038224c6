"""`torch.load`, whose tensors need take no RAM while a loader runs."""

import os
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.memory.file import File, Run
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.origins import Origins


class _Thread(threading.local):
    archive: "_Archive | None" = None  # that `torch.load` is about to map


_thread = _Thread()


class _Archive:
    """Takes the place of the mapping from which torch cuts each storage."""

    def __init__(self, origins: Origins, file: File) -> None:
        self._origins, self._file = origins, file

    def __getitem__(self, part: slice) -> torch.UntypedStorage:
        run = Run(self._file, part.start, part.stop - part.start)
        if run.size < MIN_WEIGHT_BYTES:
            return Extent(run.file, "a tensor", run.offset, run.size).read().untyped_storage()
        return self._origins.copy_of(run).untyped_storage()


def _holds_bare_bytes(path: Path) -> bool:
    """Not in torch's older format, zipped again with compression, or TorchScript's."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(
                entry.compress_type or entry.filename.endswith("/constants.pkl")
                for entry in archive.infolist()
            )
    except (OSError, zipfile.BadZipFile):
        return False


def loader_patches(origins: Origins, is_loading: Callable[[], bool]) -> list[Patch]:
    def from_file(stock: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        archive, _thread.archive = _thread.archive, None
        if archive:
            return archive
        storage: Any = stock(filename, *args, **kwargs)
        if is_loading():
            origins.note_mapping(storage, filename)
        return storage

    def load(stock: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = is_loading() and isinstance(f, (str, os.PathLike)) and kwargs.get("mmap") is None
        file = origins.file_at(Path(f)) if is_ours and _holds_bare_bytes(Path(f)) else None
        if not file:
            return stock(f, *args, **kwargs)
        try:
            _thread.archive = _Archive(origins, file)
            kwargs["mmap"] = True
            return stock(f, *args, **kwargs)
        finally:
            _thread.archive = None

    return [Patch("torch:UntypedStorage.from_file", from_file), Patch("torch:load", load)]
