"""Tensors over the other modules' memory."""

from typing import Any

import torch

from aimdo_comfyui import _session
from aimdo_core.base.errors import logger
from aimdo_core.torch_compat.plain_tensors import bytes_of, host_bytes_at, storage_at


def get_tensor_from_raw_ptr(ptr: int, size: int, device: torch.device) -> torch.Tensor:
    attached = _session.attached.get(device.index)
    return bytes_of(storage_at(ptr, size, attached[0].torch_device if attached else device))


def aimdo_to_tensor(alloc: tuple[Any, int, int], device: torch.device) -> torch.Tensor:
    return get_tensor_from_raw_ptr(alloc[1], alloc[2], device)


def hostbuf_to_tensor(hostbuf: Any) -> torch.Tensor:
    if not hostbuf.size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return host_bytes_at(hostbuf.get_raw_address(), hostbuf.size, hostbuf)


class CUDAPluggableAllocator(torch.cuda.memory.CUDAPluggableAllocator):
    def __init__(self) -> None:
        path = str(_session.library().path)
        super().__init__(path, "aimdo_pluggable_allocate", "aimdo_pluggable_free")


def get_torch_allocator() -> CUDAPluggableAllocator | None:
    logger.warning("aimdo: this allocator is experimental, and torch's own exerts pressure too")
    return CUDAPluggableAllocator() if _session.lib else None
