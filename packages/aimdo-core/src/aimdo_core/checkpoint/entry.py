"""A tensor in a file, of any format."""

from dataclasses import dataclass

import torch

from aimdo_core.base.sizes import MIB
from aimdo_core.sources.extent import Extent

COMPARED_BYTES = 16 * MIB


@dataclass(frozen=True)
class Entry:
    extent: Extent
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        if not self.extent.size:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self.extent.read().view(self.dtype).view(self.shape)

    def gives_the_same(self, other: "Entry", dtype: torch.dtype) -> bool:
        """Bit for bit, once both have that type."""
        if self.shape != other.shape:
            return False
        count, step = self.extent.size // self.dtype.itemsize, COMPARED_BYTES // dtype.itemsize
        for first in range(0, count, step):
            ours, theirs = (
                each._elements(first, min(step, count - first)) for each in (self, other)
            )
            if not torch.equal(
                ours.to(dtype).view(torch.uint8), theirs.to(dtype).view(torch.uint8)
            ):
                return False
        return True

    def _elements(self, first: int, count: int) -> torch.Tensor:
        size = self.dtype.itemsize
        return self.extent.read_rows([first * size], count * size)[0].view(self.dtype)
