"""A file that the native core holds open, for reading."""

import os
import weakref
from pathlib import Path

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError


class File:
    def __init__(self, library: Library, path: Path) -> None:
        self.path, self.library = path, library
        if not path.is_file():
            raise CheckpointError(f"{path} is missing, or is not a file: check the path")
        try:
            self.handle = library.create(library.aimdo_file_open, os.fsencode(path))
        except CheckpointError as error:
            raise CheckpointError(
                f"{path}: {error}. Check its permissions, and that nothing is writing to it."
            ) from None
        weakref.finalize(self, library.aimdo_file_close, self.handle).atexit = False
        self.size: int = library.aimdo_file_size(self.handle)

    @property
    def system_handle(self) -> int:
        """A descriptor, or on Windows a handle."""
        return int(self.library.aimdo_file_handle(self.handle))

    def read_only_view(self) -> int | None:
        """The address of a mapping of all of it, which lasts as long as this object."""
        return self.library.aimdo_file_read_only_view(self.handle) or None

    def page_out_view(self) -> bool:
        """Takes that view out of the process's resident set, if the system will."""
        return bool(self.library.aimdo_file_page_out_view(self.handle))
