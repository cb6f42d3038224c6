"""torch's figure for free memory, by which libraries size their caches and batches.

Weights fill whatever is free, and give it up on demand. So it counts what they hold.
"""

from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.device.device import lock
from aimdo_core.device.registry import open_devices
from aimdo_core.engine.model import models_on


def _with_weights(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int]:
    free_bytes, total_bytes = stock(*args, **kwargs)
    asked = next(iter((*args, *kwargs.values())), None)
    index = asked if isinstance(asked, int) or asked is None else torch.device(asked).index
    with lock:
        for device in open_devices():
            if (
                device.runtime.is_current(device.ordinal)
                if index is None
                else index == device.ordinal
            ):
                free_bytes += sum(model.held_bytes() for model in models_on(device))
    return min(free_bytes, total_bytes), total_bytes


PATCHES = tuple(
    Patch(target, _with_weights)
    for target in (
        "torch.cuda:mem_get_info",
        "torch.cuda.memory:mem_get_info",
        "torch.accelerator:get_memory_info",
        "torch.accelerator.memory:get_memory_info",
    )
)
