"""A copy of a file's bytes that takes no RAM until it is written to."""

from __future__ import annotations

import weakref

import torch

from aimdo_core.base import background
from aimdo_core.base.errors import CheckpointError, ExhaustedError
from aimdo_core.torch_compat.plain_tensors import host_bytes_at

from .file import Run

# Each is a mapping, of which Linux allows a process about 65,000.
MOST_VIEWS = 32768

_views: weakref.WeakValueDictionary[int, FileView] = weakref.WeakValueDictionary()


class FileView:
    """It follows its file's bytes to their copy, and keeps what was written to it. But reading it
    is not checked, as reading the file is. So it must be detached before it is left to others."""

    def __init__(self, run: Run, handle: int) -> None:
        self.run, self._handle, self._library = run, handle, run.file.library
        background.at_collection(self, self._library.aimdo_file_view_destroy, handle, run.file)
        self.address: int = self._library.aimdo_file_view_address(handle)
        _views[self.address] = self

    @classmethod
    def of(cls, run: Run) -> FileView | None:
        file, offset, size = run
        create = file.library.aimdo_file_view_create
        handle = create(file.handle, offset, size) if len(_views) < MOST_VIEWS else None
        return cls(run, handle) if handle else None

    def bytes(self) -> torch.Tensor:
        return host_bytes_at(self.address, self.run.size, self)

    def is_unwritten(self) -> bool:
        """False if that is not known."""
        return bool(self._library.aimdo_file_view_is_unwritten(self._handle))

    def detach(self) -> None:
        """Gives it memory of its own, at the same address."""
        try:
            self._library.call("file_view_detach", self._handle)
        except CheckpointError as error:
            raise CheckpointError(
                f"tensors were being read from {self.run.file.path}, but {error}: load them again"
            ) from None
        except ExhaustedError:
            raise ExhaustedError(
                f"no room for the tensors that were read from {self.run.file.path}, beside the "
                "model's weights: free some RAM, or keep fewer of them"
            ) from None


def view_behind(storage: torch.UntypedStorage) -> FileView | None:
    is_foreign = storage.device.type == "cpu" and not storage.resizable()
    view = _views.get(storage.data_ptr()) if is_foreign else None
    return view if view and storage.nbytes() <= view.run.size else None
