"""Runs torch's RNNs over offloaded weights.

cuDNN wants all of an RNN's weights in one buffer, and torch re-points the parameters at it, below
any dispatch. So each call is made by a stand-in for the module, which holds copies.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import (
    RNN_WEIGHT_REFERENCES,
    flatten_rnn_weights,
    rnn_weight_names,
)

_STOCK_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


def is_customised(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(module, nn.RNNBase) and (
        type(module).forward not in _STOCK_FORWARDS
        or (forward is not None and "flatten_parameters" not in vars(module))  # not ours
    )


def let_go_of_parameters(module: nn.Module) -> None:
    """torch swaps no tensor that is weakly referenced. Moving the module renews these."""
    for part in module.modules():
        if isinstance(part, nn.RNNBase):
            setattr(part, RNN_WEIGHT_REFERENCES, [None] * len(rnn_weight_names(part)))


def through_copies(module: nn.RNNBase) -> Callable[..., Any]:
    @never_compiled
    def forward(*args: Any, **kwargs: Any) -> Any:
        stand_in = object.__new__(type(module))
        attributes = vars(stand_in)
        attributes.update(vars(module))
        attributes.pop("flatten_parameters", None)
        with torch.inference_mode(False):  # so that they require gradients as the weights do
            for name in rnn_weight_names(module):
                attributes[name] = getattr(module, name).clone()
            flatten_rnn_weights(stand_in)
        return type(module).forward(stand_in, *args, **kwargs)

    return forward
