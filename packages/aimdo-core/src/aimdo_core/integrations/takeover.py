"""What taking a model over from any other offloader needs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import UsageError
from aimdo_core.base.sizes import format_size
from aimdo_core.modules.inventory import weights_of
from aimdo_core.modules.restoring import left_by


@dataclass
class Takeover:
    library: Library
    device: torch.device
    has_checkpoint: bool
    _before: list[tuple[Any, Any]] = field(default_factory=list)

    def will_change(self, *containers: dict[str, Any] | list[Any]) -> None:
        self._before += [(container, container.copy()) for container in containers]

    def undo(self) -> None:
        while self._before:
            container, contents = self._before.pop()
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)

    def check_ram(self, on_disk: Iterable[torch.Tensor], offloader: str) -> None:
        size = sum(tensor.nbytes for tensor in on_disk)
        available = self.library.aimdo_available_ram_bytes()
        if size > available:
            raise UsageError(
                f"{offloader} keeps {format_size(size)} of weights on disk, and only "
                f"{format_size(available)} of RAM is free to take them over: build the model "
                "under accelerate.init_empty_weights(), and pass checkpoint="
            )


def is_outermost(module: nn.Module, python_module: str) -> bool:
    """Whether that code was the last to wrap its `forward`. Unwrapping drops any later wrapper."""
    forward = vars(module).get("forward")
    return isinstance(forward, functools.partial) and forward.func.__module__ == python_module


def drop_needless_forward(module: nn.Module) -> None:
    """Unwrapping leaves the class's own on the instance, where it would rule out fast paths."""
    if vars(module).get("forward") == MethodType(type(module).forward, module):
        del vars(module)["forward"]


def home_of(module: object) -> torch.device | None:
    """The device that aimdo has offloaded it to, or any part of it."""
    weights = weights_of([module]) if isinstance(module, nn.Module) else []
    return next((weight.model.device.torch_device for weight in weights if weight.offloaded), None)


def is_ours(module: object) -> bool:
    """Whether it is offloaded, or will be again once it returns from the CPU."""
    return isinstance(module, nn.Module) and bool(home_of(module) or left_by(module))


def refusal(offloader: str, module: nn.Module) -> UsageError:
    return UsageError(
        f"aimdo has offloaded this {type(module).__name__} already, so {offloader} cannot take "
        "it too: leave that call out, or call aimdo.restore() first"
    )
