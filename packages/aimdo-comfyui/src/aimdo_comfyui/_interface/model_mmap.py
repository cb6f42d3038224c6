"""A whole file, mapped read-only."""

import os
from pathlib import Path

from aimdo_comfyui import _session
from aimdo_comfyui._session import Failure, failing_plainly
from aimdo_core.memory.file import File

__getattr__ = _session.module_attribute


class ModelMMAP:
    @failing_plainly
    def __init__(self, filepath: str | bytes | os.PathLike[str]) -> None:
        self.state = file = File(_session.library(), Path(os.fsdecode(filepath)))
        if not file.size:
            raise Failure(f"{file.path} is empty: download it again")
        self._address: int = file.library.aimdo_file_read_only_view(file.handle)
        if not self._address:
            raise Failure(f"the system would not map {file.path}: copy it to a local disk")

    def get(self) -> int:
        return self._address

    def get_file_handle(self) -> int:
        return int(self.state.library.aimdo_file_handle(self.state.handle))

    def bounce(self) -> bool:
        return bool(self.state.library.aimdo_file_page_out_view(self.state.handle))
