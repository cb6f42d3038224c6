"""The parts of files that weights are read from, for as long as a model lives."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from aimdo_core.base.errors import CheckpointError
from aimdo_core.memory.file import File
from aimdo_core.torch_compat.plain_tensors import host_bytes_at


@dataclass(frozen=True)
class Extent:
    """Named bytes of a file."""

    file: File
    name: str
    offset: int
    size: int

    def read(self) -> torch.Tensor:
        return self.read_pieces([0], self.size)[0]

    def read_bytes(self) -> bytes:
        values = self.read()
        return ctypes.string_at(values.data_ptr(), self.size)

    def read_pieces(self, offsets: Sequence[int], size: int) -> torch.Tensor:
        """A row of `size` bytes for each offset into the extent."""
        pieces = torch.empty(len(offsets), size, dtype=torch.uint8, device="cpu")
        starts = (ctypes.c_uint64 * len(offsets))(*(self.offset + offset for offset in offsets))
        read = self.file.library.aimdo_file_read
        if read(self.file.handle, starts, len(starts), size, pieces.data_ptr()):
            raise self.failure()
        return pieces

    def check_unchanged(self) -> None:
        self.read_pieces([], 0)

    def mapped(self) -> torch.UntypedStorage | None:
        """Costs no RAM until it is touched, and its writes go nowhere."""
        address = self.file.library.aimdo_file_view(self.file.handle)
        if not address:
            return None
        return host_bytes_at(address + self.offset, self.size, self.file).untyped_storage()

    def failure(self) -> CheckpointError:
        """Words the native library's last error on this thread."""
        reason = self.file.library.aimdo_last_error().decode(errors="replace")
        return CheckpointError(
            f"cannot read {self.name!r} at byte {self.offset} of {self.file.path}: {reason}. "
            "Once the file is whole, build the model and offload it again."
        )
