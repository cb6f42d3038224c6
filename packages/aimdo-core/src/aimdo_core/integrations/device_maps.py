"""The `device_map` that Hugging Face's loaders take, and the `hf_device_map` that they leave."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.discovery import backend
from aimdo_core.backend.plugin import runtime_of
from aimdo_core.base.errors import BackendError

DEVICE_MAP = "hf_device_map"
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def is_our_kind(place: Any) -> bool:
    """Whether aimdo computes on such a device. On the simulator, that includes the CPU."""
    if type(place) is int or torch.device(place).type == "cuda":
        return True
    with suppress(BackendError):
        return runtime_of(backend()).resolve(0)[1].type == torch.device(place).type
    return False


def gpu_of_rank() -> torch.device:
    """With no index, the current one. A launcher's worker may load before it chooses its own."""
    rank = os.getenv("LOCAL_RANK", "")
    has_chosen = torch.cuda.is_initialized() and torch.cuda.current_device()  # type: ignore[no-untyped-call]
    if rank.isdigit() and int(rank) < torch.cuda.device_count() and not has_chosen:
        return torch.device("cuda", int(rank))
    return torch.device("cuda")


def gpu_asked_for(device_map: object) -> torch.device | None:
    """By a device map that means "on the GPU, as far as it fits". It may have no index."""
    if isinstance(device_map, dict):
        gpu = next(filter(None, map(gpu_asked_for, device_map.values())), None)
        is_simulated = not gpu and "disk" in device_map.values() and is_our_kind("cpu")
        return torch.device("cuda") if is_simulated else gpu
    if device_map in _AUTOMATIC:
        return gpu_of_rank()
    if type(device_map) is int:
        return torch.device("cuda", device_map)
    is_gpu = isinstance(device_map, (str, torch.device)) and str(device_map).startswith("cuda")
    return torch.device(str(device_map)) if is_gpu else None


def is_split(device_map: object) -> bool:
    """By hand, so that accelerate would put hooks on the model."""
    places = set(device_map.values()) if isinstance(device_map, dict) else set()
    return len(places) > 1 or "disk" in places


def without_device_map(options: dict[str, Any]) -> dict[str, Any]:
    """A loader's options. A quantiser needs a split map, since it spares what is not on a GPU."""
    device_map = options.get("device_map")
    is_needed = is_split(device_map) and options.get("quantization_config") is not None
    if is_needed or not gpu_asked_for(device_map):
        return options
    return {name: value for name, value in options.items() if name != "device_map"}


def place_of(device: torch.device) -> object:
    """As a device map names it. Libraries would take the name "cpu" for accelerate's offloading."""
    return device.index if device.type == "cuda" else device


def leave_map(modules: Iterable[nn.Module], device: torch.device) -> None:
    for module in modules:
        vars(module)[DEVICE_MAP] = {"": place_of(device)}
