"""Runs torch's RNNs over offloaded weights.

cuDNN wants all of an RNN's weights in one buffer, and torch re-points the parameters at it, below
any dispatch. So each call is made on a shallow copy of the module, with copied weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import flatten_rnn_weights, inference_mode, rnn_weight_names

_STOCK_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


def is_customised(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(module, nn.RNNBase) and (
        type(module).forward not in _STOCK_FORWARDS
        or (forward is not None and "flatten_parameters" not in vars(module))  # not ours
    )


def is_stock(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and not is_customised(module)


def _would_be_cast_at_every_step(weight: torch.Tensor) -> bool:
    """Autocast casts a weight once, but a copy at each use, which rounds its gradient otherwise.
    That is so only in torch's own cells, which need no buffer."""
    by_cudnn = weight.is_cuda and torch.backends.cudnn.enabled
    return (
        torch.is_grad_enabled() and torch.is_autocast_enabled(weight.device.type) and not by_cudnn
    )


def through_copies() -> Callable[..., Any]:
    @never_compiled
    def forward(module: nn.RNNBase, /, *args: Any, **kwargs: Any) -> Any:
        weights = {name: getattr(module, name) for name in rnn_weight_names(module)}
        if _would_be_cast_at_every_step(next(iter(weights.values()))):
            return type(module).forward(module, *args, **kwargs)
        duplicate = object.__new__(type(module))
        attributes = vars(duplicate)
        attributes.update(vars(module))
        attributes.pop("flatten_parameters", None)
        with inference_mode(False):  # so that they require gradients as the weights do
            attributes.update({name: weight.clone() for name, weight in weights.items()})
            flatten_rnn_weights(duplicate)
        return type(module).forward(duplicate, *args, **kwargs)

    return forward
