"""torch's settings that change a product's bits. Add-ons set them for one sampler at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aimdo_core.base.interrupts import Result, then_always

_NAMES = (
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    # torch refuses to read the older one once the newer has been set.
    "fp32_precision" if hasattr(torch.backends.cuda.matmul, "fp32_precision") else "allow_tf32",
)


def _current() -> dict[str, Any]:
    return {name: getattr(torch.backends.cuda.matmul, name) for name in _NAMES}


def _set(values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(torch.backends.cuda.matmul, name, value)


class ProductSettings:
    """As they are when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._values, kind = _current(), device.type
        self._autocast = torch.is_autocast_enabled(kind) and (kind, torch.get_autocast_dtype(kind))

    def run(self, function: Callable[[], Result]) -> Result:
        """Needs autocast to be off, or as it was."""
        if self._autocast:
            function = torch.autocast(*self._autocast)(function)
        if (now := _current()) == self._values:
            return function()
        changed = [name for name in _NAMES if now[name] != self._values[name]]

        def run_changed() -> Result:
            _set({name: self._values[name] for name in changed})
            return function()

        return then_always(run_changed, partial(_set, {name: now[name] for name in changed}))
