"""Ordinary device memory that is a weight, for as long as somebody else holds it too.

After `p.data = t`, or while a collective is under way, that memory may be read or written at any
time. So it is the weight's truth, until we are the last to hold it.
"""

import weakref

import torch

from aimdo_core.base.sizes import round_down
from aimdo_core.engine.layout import ALIGNMENT
from aimdo_core.torch_compat.internals import inference_mode, storage_identity
from aimdo_core.torch_compat.plain_tensors import bytes_of, other_holders

# By the identity of the storage that they are parts of.
_parts = weakref.WeakValueDictionary[int, "weakref.WeakSet[SharedStorage]"]()


class SharedStorage:
    """It is its own lease, which keeps the memory alive."""

    def __init__(
        self, whole: torch.UntypedStorage, begin: int, end: int, origin: int | None = None
    ) -> None:
        """The weight's bytes begin at `origin`: by default, one that keeps their alignment."""
        self.origin = round_down(begin, ALIGNMENT) if origin is None else origin
        self.storage: torch.UntypedStorage = whole[self.origin : end]
        self._whole, self._begin, self._end = whole, begin, end
        self._siblings = _parts.setdefault(storage_identity(whole), weakref.WeakSet())
        self._siblings.add(self)

    @property
    def address(self) -> int:
        return self.storage.data_ptr()

    def bytes(self) -> torch.Tensor:
        with inference_mode(False):
            return bytes_of(self.storage)

    def is_shared(self) -> bool:
        """With any tensor, or with a weight that overlaps it."""
        siblings = list(self._siblings)
        return (
            other_holders(self.storage) > 0
            or other_holders(self._whole) > len(siblings)
            or sum(each._begin < self._end and self._begin < each._end for each in siblings) > 1
        )

    def release(self) -> None:
        pass


class KeptStorage(SharedStorage):
    """For good. It has the storage itself, and so follows a tensor that is resized."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        storage.data_ptr()  # which ends copying on write
        self.origin, self.storage = 0, storage

    def is_shared(self) -> bool:
        return True
