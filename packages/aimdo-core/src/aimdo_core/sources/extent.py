"""A weight's bytes in a file, which is read for as long as the model lives."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from aimdo_core.base.errors import AimdoError, CheckpointError
from aimdo_core.device.device import Device
from aimdo_core.memory.file import File, JoinedFile, Safety
from aimdo_core.torch_compat.internals import compile_context
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

from .source import Location, Source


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
        with torch.inference_mode(False):
            rows = torch.empty(len(offsets), row_bytes, dtype=torch.uint8, device="cpu")
        starts = (ctypes.c_uint64 * len(offsets))(*(self.offset + offset for offset in offsets))
        read = self.file.library.aimdo_file_read
        self._check(read(self.file.handle, starts, len(starts), row_bytes, rows.data_ptr()))
        return rows

    def upload(self, device: Device, address: int) -> None:
        copy, stream = device.library.aimdo_copy_extent_to_device, device.current_stream()
        self._check(copy(device.handle, self.file.handle, self.offset, self.size, address, stream))

    def check_unchanged(self) -> None:
        self.read_rows([], 0)

    def storage_without_loading(self) -> torch.UntypedStorage | None:
        """A mapping, whose writes go nowhere."""
        if isinstance(self.file, JoinedFile):  # the compiler wants only a size and an identity
            blank = torch.empty(self.size, dtype=torch.uint8, device="cpu")
            return blank.untyped_storage() if compile_context() else None
        if self.file.safety in (Safety.UNGUARDED, Safety.LOST):
            self.check_unchanged()
            self.file.copy_aside()
        address = self.file.library.aimdo_file_view(self.file.handle)
        if not address:
            return None
        return host_bytes_at(address + self.offset, self.size, self.file).untyped_storage()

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
