"""A tensor in a file, of any format."""

from dataclasses import dataclass

import torch

from aimdo_core.sources.extent import Extent


@dataclass(frozen=True)
class Entry:
    extent: Extent
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self) -> torch.Tensor:
        if not self.extent.size:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self.extent.read().view(self.dtype).view(self.shape)
