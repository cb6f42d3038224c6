"""DistributedDataParallel, which begins by giving every rank the first one's weights.

It would read hundreds of MB of them in one operator, and then write them all, which takes a
weight out of its file although the bytes are nearly always the same.
"""

from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.internals import BROADCAST_COALESCED, buckets_of
from aimdo_core.torch_compat.plain_tensors import bare


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _broadcast(
    stock: Callable[..., None],
    process_group: Any,
    tensors: list[torch.Tensor],
    buffer_size: int,
    src: int = 0,
) -> None:
    if not any(isinstance(tensor, OffloadedTensor) for tensor in tensors):
        stock(process_group, tensors, buffer_size, src)
        return
    tensors = [each.detach() for each in tensors]
    # The same buckets, since another rank's model may not be offloaded.
    for bucket in buckets_of(tensors, buffer_size):
        ours = {at: bare(tensors[at]) for at in bucket if isinstance(tensors[at], OffloadedTensor)}
        copies = {at: weight.clone() for at, weight in ours.items()}
        stock(process_group, [copies.get(at, tensors[at]) for at in bucket], buffer_size, src)
        for at, weight in ours.items():
            if not torch.equal(_bits(weight), _bits(copies[at])):
                weight.copy_(copies[at])


PATCHES = (Patch(f"torch.distributed:{BROADCAST_COALESCED}", _broadcast),)
