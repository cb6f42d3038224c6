"""Lets a cache keep its unchanged rows where they are in RAM.

Appending by `torch.cat` and reordering beams both make a new tensor, all of which would have to be
written back. So the cache keeps instead an equal one, in the block that it had.
"""

import math
from typing import Any

import torch
from torch import Tensor

from aimdo_core.torch_compat.plain_tensors import as_bits, other_holders

from . import interception, spiller

ROWS = -2  # the dimension that grows
# So the whole is written once in this share of its length.
ROWS_PER_SPARE = 16


def is_in_ram(tensor: object) -> bool:
    return type(tensor) is Tensor and spiller.holding(tensor) is not None


def _strides(shape: torch.Size, capacity: int) -> list[int]:
    sizes = [*shape[:ROWS], capacity, shape[-1]]
    return [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]


def _capacity(old: Tensor, whole: Tensor) -> int:
    """The rows that its block has, if we may write to those after its own."""
    capacity = old.untyped_storage().nbytes() * whole.shape[ROWS] // whole.nbytes
    is_laid_out = list(old.stride()) == _strides(whole.shape, capacity) and not old.storage_offset()
    # Another view may be longer, as after the cache was cropped or copied.
    is_ours = other_holders(old.untyped_storage()) == 1 and old.dtype == whole.dtype
    is_writable = old.is_inference() == torch.is_inference_mode_enabled()
    return capacity if is_laid_out and is_ours and is_writable else 0


def appended(old: Tensor, whole: Tensor) -> Tensor:
    """Equal to `whole`, which is `old` with more rows. In RAM, if `old` is and there is room."""
    holder, count, kept = spiller.holding(old), whole.shape[ROWS], old.shape[ROWS]
    if not holder or whole.requires_grad or not whole.is_contiguous():
        return whole
    with interception.unseen():
        storage: torch.UntypedStorage | None = old.untyped_storage()
        if (capacity := _capacity(old, whole)) < count:
            capacity, kept = count + count // ROWS_PER_SPARE + 1, 0
            storage = holder.allocate_in_ram(whole.nbytes // count * capacity)
        if storage is None:
            return whole
        strides = _strides(whole.shape, capacity)
        if not kept:  # or saving the cache would save what other tensors left there
            spare = [*whole.shape[:ROWS], capacity - count, whole.shape[-1]]
            whole.new_empty(0).set_(storage, count * strides[ROWS], spare, strides).zero_()
        result = whole.new_empty(0).set_(storage, 0, whole.shape, strides)
        result[..., kept:, :] = whole[..., kept:, :]
    return holder.adopt(result)


class Reordering:
    """Of one tensor, whose `copy` in VRAM takes its place meanwhile."""

    def __init__(self, old: Tensor) -> None:
        self._storage = old.untyped_storage()
        self._form = old.shape, old.stride()
        self.copy = old.clone(memory_format=torch.contiguous_format)

    def finish(self, new: Tensor) -> Tensor:
        """Equal to `new`. In the old one's block, unless that can still be read."""
        copy = self.copy
        is_alike = (new.shape, new.dtype, new.device) == (copy.shape, copy.dtype, copy.device)
        if not is_alike or new is copy or new.requires_grad or other_holders(self._storage):
            return new
        # Beams share their prompt, so only their last rows differ.
        differs = (as_bits(new) != as_bits(copy)).any(-1)
        changed = differs.flatten(0, -2).any(0).nonzero().flatten().tolist()
        with interception.unseen():
            result = new.new_empty(0).set_(self._storage, 0, *self._form)
            if changed:
                rows = slice(changed[0], changed[-1] + 1)
                result[..., rows, :] = new[..., rows, :]
        return result


def may_reorder(tensor: Any) -> bool:
    """In other layouts than these, rows may overlap."""
    if not is_in_ram(tensor) or tensor.dim() <= -ROWS or tensor.storage_offset():
        return False
    if tensor.is_complex() or not tensor.numel():
        return False
    return tensor.is_contiguous() or _capacity(tensor, tensor) > 0
