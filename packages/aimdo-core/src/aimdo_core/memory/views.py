"""The tensors over a VBAR, which must not reach its addresses once those are gone.

They do not keep it alive. A caller that caches them expects its memory back all the same.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_GONE = (
    "This tensor lay in an aimdo VBAR that has been closed or collected. "
    "Keep the VBAR open for as long as you use the tensor, or clone the tensor first."
)


class Views:
    def __init__(self, has_memory: Callable[[int, int], bool]) -> None:
        """`has_memory` takes an address and a size."""
        self._has_memory = has_memory
        # By storage, which every view of a tensor shares.
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._lock = threading.RLock()

    def add(self, storage: torch.UntypedStorage) -> None:
        with self._lock:
            self._storages.add(storage)

    def _live(self) -> list[torch.UntypedStorage]:
        with self._lock:
            storages = list(self._storages)
        if storages:  # or torch may not be there
            from aimdo_core.torch_compat.internals import own

            for storage in storages:
                own(storage)
        return storages

    def before_closing(self) -> None:
        """The simulator's are CPU tensors, which torch cannot make raise. They get a copy."""
        for storage in self._live():
            if storage.device.type == "cpu" and self._has_memory(storage.data_ptr(), len(storage)):
                with contextlib.suppress(RuntimeError):  # the system has no shared memory left
                    storage.share_memory_()  # moves it in place

    def after_closing(self) -> None:
        for storage in self._live():
            if storage.device.type != "cpu":
                from aimdo_core.torch_compat.internals import forbid_data_access

                forbid_data_access(storage, _GONE)
        with self._lock:
            self._storages.clear()

    def cut_off(self) -> None:
        self.before_closing()
        self.after_closing()
