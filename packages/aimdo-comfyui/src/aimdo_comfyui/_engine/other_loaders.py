"""Notices an add-on that moves a model to the GPU itself, since users would blame aimdo for it."""

import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from aimdo_comfyui import _comfy, _session
from aimdo_core.base.errors import warn_once
from aimdo_core.base.patching import Patch

# Less than this, such as a face detector, is no reason for a card to run short.
CARD_PER_MODEL = 8

_moved_bytes: Counter[str] = Counter()  # in all, since some move one block at a time


def _move(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    before = getattr(next(module.parameters(), None), "device", None)
    result = stock(module, *args, **kwargs)
    after = getattr(next(module.parameters(), None), "device", None)
    for device in _session.devices() if after != before else ():
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        if after == device.torch_device and (add_on := _comfy.add_on_behind(files)):
            _moved_bytes[add_on] += sum(each.nbytes for each in module.parameters())
            if _moved_bytes[add_on] * CARD_PER_MODEL >= device.total_bytes:
                warn_once(
                    f"the add-on {add_on} moves its model to the GPU itself, so aimdo cannot "
                    "stream that model: if it does not fit, use ComfyUI's own loader nodes"
                )
    return result


PATCHES = [Patch(f"torch.nn:Module.{name}", _move) for name in ("to", "cuda")]
