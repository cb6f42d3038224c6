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
