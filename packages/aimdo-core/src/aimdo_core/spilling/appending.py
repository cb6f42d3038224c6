"""Lets a cache that grows by `torch.cat` keep its old rows where they are in RAM.

Each result is a new tensor, all of which would have to be written back. So the cache keeps instead
an equal one, in a block with room for more rows.
"""

import math

import torch
from torch import Tensor

from aimdo_core.torch_compat.plain_tensors import other_holders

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
