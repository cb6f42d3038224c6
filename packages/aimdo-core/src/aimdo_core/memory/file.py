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
from aimdo_core.base.errors import CheckpointError, warn_once

NO_NOTICE = (
    "the system gives no notice before such a file is written to (it must be yours, on a local "
    "disk, and not open for writing)"
)


class Safety(IntEnum):
    """`aimdo_file_safety`."""

    UNGUARDED = 0
    GUARDED = 1
    COPIED = 2
    LOST = 3


_SAFETIES = tuple(Safety)


def _close(library: Library, handle: int, _kept: object) -> None:
    """It holds until now what the native file reads: a guarded mapping, or the joined files."""
    library.aimdo_file_close(handle)


class File:
    view_address: int | None = None  # of its read-only view

    def __init__(
        self, library: Library, path: Path, mapping: tuple[int, int, object] | None = None
    ) -> None:
        """Its bytes are copied aside before anyone writes to it, if the system gives notice. Given
        the address, size and owner of a `mapping` of it, it guards that and is not to be read."""
        self.path, self.library = path, library
        if not path.is_file():
            raise CheckpointError(f"{path} is missing, or is not a file: check the path")
        try:
            self.handle = library.create(library.aimdo_file_open, os.fsencode(path))
        except CheckpointError as error:
            raise CheckpointError(
                f"{path}: {error}. Check its permissions, and that nothing is writing to it."
            ) from None
        weakref.finalize(self, _close, library, self.handle, mapping).atexit = False
        self.size: int = library.aimdo_file_size(self.handle)
        address, size, _ = mapping or (None, 0, None)
        library.aimdo_file_guard(self.handle, os.fsencode(path.resolve()), address, size)
        self.safety_now = ctypes.c_int.from_address(library.aimdo_file_safety_address(self.handle))
        if not mapping:
            _files.add(self)

    @property
    def safety(self) -> Safety:
        return _SAFETIES[self.safety_now.value]

    def guard_after_fork(self) -> None:
        self.library.aimdo_file_guard_after_fork(self.handle)

    def copy_aside(self) -> None:
        """For an unguarded file whose mapping others must be able to read."""
        warn_once(
            f"files in {self.path.parent} are copied to a temporary file, because {NO_NOTICE}"
        )
        self.library.aimdo_file_copy_aside(self.handle)
        if self.safety != Safety.COPIED:
            raise CheckpointError(
                f"{self.path} could not be copied to a temporary file: check that it has not "
                "changed, and make room beside it or in /var/tmp"
            )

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
        files, offsets, sizes = zip(*runs, strict=True)
        self.path, self.library, self.size = files[0].path, files[0].library, sum(sizes)
        handles = (ctypes.c_void_p * len(runs))(*(file.handle for file in files))
        numbers = ctypes.c_uint64 * len(runs)
        arguments = (handles, numbers(*offsets), numbers(*sizes), len(runs))
        self.handle = self.library.create(self.library.aimdo_file_join, *arguments)
        weakref.finalize(self, _close, self.library, self.handle, files).atexit = False


_files: weakref.WeakSet[File] = weakref.WeakSet()


def viewed_at(address: int, size: int) -> Run | None:
    """The bytes that a read-only view has there, which nobody can have written to."""
    for file in list(_files):
        if file.view_address and 0 <= address - file.view_address <= file.size - size:
            return Run(file, address - file.view_address, size)
    return None


def _guard_again_in_child() -> None:
    for file in list(_files):
        file.guard_after_fork()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_guard_again_in_child)
