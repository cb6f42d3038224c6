"""A weight's bytes in a file, which is read for as long as the model lives."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from aimdo_core.base.errors import AimdoError, CheckpointError, warn_once
from aimdo_core.base.sizes import MIB
from aimdo_core.memory.file import NO_NOTICE, File, JoinedFile, Run, Safety
from aimdo_core.memory.file_view import FileView
from aimdo_core.torch_compat.internals import inference_mode
from aimdo_core.torch_compat.plain_tensors import same_bytes

from .source import Location, Source

# Small enough to stay in the processor's cache.
COMPARED_BYTES = MIB


@dataclass(frozen=True)
class Extent(Source):
    """Named bytes of a file."""

    file: File
    name: str
    offset: int
    size: int
    misalignment: int = 0
    takes_ram = False

    def locate(self) -> Location:
        return Location(self.offset, self.file.handle)

    def read(self) -> torch.Tensor:
        return self.read_rows([0], self.size)[0]

    def read_bytes(self) -> bytes:
        values = self.read()
        return ctypes.string_at(values.data_ptr(), self.size)

    def read_rows(self, offsets: Sequence[int], row_bytes: int) -> torch.Tensor:
        with inference_mode(False):
            rows = torch.empty(len(offsets), row_bytes, dtype=torch.uint8, device="cpu")
        starts = (ctypes.c_uint64 * len(offsets))(*(self.offset + offset for offset in offsets))
        read = self.file.library.aimdo_file_read
        self._check(read(self.file.handle, starts, len(starts), row_bytes, rows.data_ptr()))
        return rows

    def read_stored(self, begin: int, size: int, destination: int) -> None:
        start, read = ctypes.c_uint64(self.offset + begin), self.file.library.aimdo_file_read
        self._check(read(self.file.handle, ctypes.byref(start), 1, size, destination))

    def check_unchanged(self) -> None:
        self.read_rows([], 0)

    def may_be_viewed(self) -> bool:
        """Reading a view is not checked, so a file that gives no notice is copied aside first."""
        file = self.file
        if isinstance(file, JoinedFile) or file.opened_by != os.getpid():
            return False
        if file.safety != Safety.UNGUARDED:
            return True
        self.check_unchanged()
        warn_once(f"files in {file.path.parent} are copied aside, because {NO_NOTICE}")
        return file.copy_aside()

    def view(self) -> FileView | None:
        return FileView.of(Run(self.file, self.offset, self.size))

    def holds(self, values: torch.Tensor) -> bool:
        """Whether it can be read, and begins with those bytes."""
        try:
            for at in range(0, len(values), COMPARED_BYTES):
                ours = values[at : at + COMPARED_BYTES].to("cpu", copy=True)
                if not same_bytes(ours, self.read_rows([at], len(ours))[0]):
                    return False
        except CheckpointError:
            return False
        return True

    def failure(self, error: AimdoError) -> AimdoError:
        if not isinstance(error, CheckpointError):
            return error
        return CheckpointError(
            f"cannot read {self.name!r} at byte {self.offset} of {self.file.path}: {error}. "
            "Once the file is whole, build the model and offload it again."
        )

    def _check(self, status: int) -> None:
        if status:
            raise self.failure(self.file.library.error(status))
