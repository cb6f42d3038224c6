"""accelerate's hooks also bring a call's inputs to the GPU. A program may rely on that."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from aimdo_core.torch_compat.internals import forward_pre_hooks

from .takeover import home_of

_OPERATIONS = "accelerate.utils.operations"


@dataclass(eq=False)
class _Courier:
    skip_keys: Any
    origin: torch.device | None = None  # of the last call's inputs

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (first := next(module.parameters(), None)) is None:
            return None
        self.origin = sys.modules[_OPERATIONS].find_device([args, kwargs])
        return self._send(args, first.device), self._send(kwargs, first.device)

    def send_back(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._send(output, self.origin) if self.origin else output

    def _send(self, values: Any, device: torch.device) -> Any:
        return sys.modules[_OPERATIONS].send_to_device(values, device, skip_keys=self.skip_keys)


def _add_courier(module: nn.Module, skip_keys: Any) -> _Courier | None:
    if any(isinstance(hook, _Courier) for hook in forward_pre_hooks(module).values()):
        return None
    module.register_forward_pre_hook(courier := _Courier(skip_keys), with_kwargs=True, prepend=True)
    return courier


def bring_inputs(model: nn.Module) -> None:
    """As for a model that accelerate moves whole."""
    _add_courier(model, None)


def bring_inputs_and_return_outputs(model: nn.Module, skip_keys: Any = None) -> None:
    """As for one whose layers it hooks. A method such as `encode` calls a part, not the model."""
    if courier := _add_courier(model, skip_keys):
        model.register_forward_hook(courier.send_back)
    for part in filter(home_of, model.children()):
        _add_courier(part, skip_keys)
