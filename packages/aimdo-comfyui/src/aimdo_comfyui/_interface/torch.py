"""Tensors over the other modules' memory."""

from typing import Any

import torch

from aimdo_comfyui import _session
from aimdo_core.backend.plugin import runtime_of
from aimdo_core.base.errors import logger
from aimdo_core.torch_compat.plain_tensors import bytes_at, bytes_of, host_bytes_at, storage_at

Place = torch.device | str | int


def _torch_device(device: Place) -> torch.device:
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type != "cuda":
        return place
    index: int | None = place.index
    if index is None:
        current = runtime_of(_session.plugin()).resolve(None)[0] if _session.lib else None
        index = torch.cuda.current_device() if current is None else current
    attached = _session.attached.get(index)
    return attached[0].torch_device if attached else torch.device("cuda", index)


def _tensor_in(owner: _session.DeviceMemory, address: int, size: int) -> torch.Tensor:
    """On the owner's device, whichever way the caller has named that."""
    storage = storage_at(address, size, owner._torch_device)
    owner._export(storage)
    return bytes_of(storage)


def get_tensor_from_raw_ptr(ptr: int, size: int, device: Place) -> torch.Tensor:
    if owner := _session.owner_of(ptr):
        return _tensor_in(owner, ptr, size)
    return bytes_at(ptr, size, _torch_device(device))


def aimdo_to_tensor(alloc: tuple[Any, int, int], device: Place) -> torch.Tensor:
    if isinstance(alloc[0], _session.LayerProxy):
        raise _session.Failure(
            "an add-on wants the VBAR memory of a layer that is on aimdo's engine, which has none: "
            "start ComfyUI with aimdo's --no-engine"
        )
    if hasattr(alloc[0], "_export"):
        return _tensor_in(alloc[0], alloc[1], alloc[2])
    return get_tensor_from_raw_ptr(alloc[1], alloc[2], device)


def hostbuf_to_tensor(hostbuf: Any) -> torch.Tensor:
    if not hostbuf.size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    export = hostbuf._buffer.export()
    return host_bytes_at(export.address, export.size, export)


class CUDAPluggableAllocator(torch.cuda.memory.CUDAPluggableAllocator):
    def __init__(self) -> None:
        path = str(_session.library().path)
        super().__init__(path, "aimdo_pluggable_allocate", "aimdo_pluggable_free")


def get_torch_allocator() -> CUDAPluggableAllocator | None:
    logger.warning("aimdo: this allocator is experimental, and torch's own exerts pressure too")
    return CUDAPluggableAllocator() if _session.lib else None
