"""A file that the native core holds open, for reading."""

import ctypes
import os
import sys
import weakref
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from aimdo_core.backend.native import Library
from aimdo_core.base import background
from aimdo_core.base.errors import CheckpointError

NO_NOTICE = (
    "the system gives no notice before such a file is written to (it must be yours, on a local "
    "disk, and not open for writing)"
)


class Safety(IntEnum):
    """`aimdo_file_safety`."""

    UNGUARDED = 0
    GUARDED = 1
    COPIED = 2


class File:
    view_address: int | None = None  # of its read-only view

    def __init__(self, library: Library, path: Path) -> None:
        """Its bytes are copied aside before anyone writes to it, if there is notice."""
        self.path, self.library, self.opened_by = path, library, os.getpid()
        if not path.is_file():
            raise CheckpointError(f"{path} is missing, or is not a file: check the path")
        try:
            self.handle = library.create("file_open", os.fsencode(path))
        except CheckpointError as error:
            raise CheckpointError(
                f"{path}: {error}. Check its permissions, and that nothing is writing to it."
            ) from None
        background.at_collection(self, library.aimdo_file_close, self.handle)
        self.size: int = library.aimdo_file_size(self.handle)
        library.aimdo_file_guard(self.handle, os.fsencode(path.resolve()))
        _files[self] = _identity(path.stat())

    @property
    def safety(self) -> Safety:
        return Safety(self.library.aimdo_file_safety_of(self.handle))

    def copy_aside(self) -> bool:
        """Returns whether no writer can reach its bytes any more."""
        self.library.aimdo_file_copy_aside(self.handle)
        return self.safety == Safety.COPIED

    def is_unchanged(self) -> bool:
        return not self.library.aimdo_file_read(self.handle, None, 0, 0, None)

    def fits_in_ram(self) -> bool:
        """Leaving half of what is free."""
        return bool(2 * self.size <= self.library.aimdo_available_ram_bytes())

    def spare_handle(self) -> None:
        """Says that nobody will ask for `system_handle`, so that it may be closed."""
        self.library.aimdo_file_spare_handle(self.handle)

    @property
    def system_handle(self) -> int:
        """A descriptor, or on Windows a handle."""
        return int(self.library.aimdo_file_handle(self.handle))

    def read_only_view(self) -> int | None:
        """The address of a mapping of all of it, which lasts as long as this object."""
        self.view_address = self.library.aimdo_file_read_only_view(self.handle) or None
        return self.view_address

    def page_out_view(self) -> bool:
        """Takes that view out of the process's resident set, if the system will."""
        return bool(self.library.aimdo_file_page_out_view(self.handle))


class Run(NamedTuple):
    file: File
    offset: int
    size: int


class JoinedFile(File):
    """Runs of files, end to end. It can only be read."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = list(runs)
        files, offsets, sizes = zip(*runs, strict=True)
        self.path, self.library, self.size = files[0].path, files[0].library, sum(sizes)
        handles = (ctypes.c_void_p * len(runs))(*(file.handle for file in files))
        numbers = ctypes.c_uint64 * len(runs)
        arguments = (handles, numbers(*offsets), numbers(*sizes), len(runs))
        self.handle = self.library.create("file_join", *arguments)
        background.at_collection(self, self.library.aimdo_file_close, self.handle, files)


_Identity = tuple[int, int]
_files = weakref.WeakKeyDictionary[File, _Identity]()
_shared = weakref.WeakValueDictionary[object, File]()


def _identity(status: os.stat_result) -> _Identity:
    return status.st_dev, status.st_ino


def open_shared(library: Library, path: Path) -> File:
    """One object for all who only read the file through us, so that it is copied aside once."""
    status = path.stat() if path.is_file() else None
    key = status and (library, _identity(status), status.st_ctime_ns)
    file = _shared.get(key)
    if not (file and file.safety != Safety.COPIED and file.is_unchanged()):
        file = _shared[key] = File(library, path)
        file.spare_handle()
    return file


def any_file_is_open() -> bool:
    return bool(_files)


def files_at(path: int | str | bytes | os.PathLike[str]) -> list[File]:
    """Those that are open here, by any name or descriptor of theirs."""
    try:
        identity = _identity(os.stat(path)) if _files else None  # noqa: PTH116
    except (OSError, ValueError):
        return []
    return [file for each in _files.keyrefs() if (file := each()) and _files[file] == identity]


def viewed_at(address: int, size: int) -> Run | None:
    """The bytes that a read-only view has there, which nobody can have written to."""
    for file in list(_files):
        if file.view_address and 0 <= address - file.view_address <= file.size - size:
            return Run(file, address - file.view_address, size)
    return None


def _after_fork() -> None:
    for file in list(_files):
        file.library.aimdo_file_after_fork(file.handle)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)
