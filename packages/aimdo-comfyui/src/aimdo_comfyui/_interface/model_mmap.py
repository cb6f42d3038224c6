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
        address = file.read_only_view()
        if not address:
            raise Failure(f"the system would not map {file.path}: copy it to a local disk")
        self._address = address

    def get(self) -> int:
        return self._address

    def get_file_handle(self) -> int:
        return self.state.system_handle

    def bounce(self) -> bool:
        return self.state.page_out_view()
