"""What torch.compile sees of a weight: a tensor that holds its serial number.

The handle is an input of the graph, so one compilation serves every block and every residency.
"""

import itertools
import weakref

import torch

from aimdo_core.base.errors import UsageError
from aimdo_core.torch_compat.internals import (
    inference_mode,
    is_functional_tensor,
    without_tracing_modes,
)
from aimdo_core.weights.weight import Weight

_handles = weakref.WeakKeyDictionary[Weight, torch.Tensor]()
_weights = weakref.WeakValueDictionary[int, Weight]()
_serials = itertools.count()


def handle_of(weight: Weight) -> torch.Tensor:
    if weight not in _handles:
        serial = next(_serials)
        _weights[serial] = weight
        with inference_mode(False), without_tracing_modes():
            _handles[weight] = torch.tensor([serial], device="cpu")
    return _handles[weight]


def weight_of(handle: torch.Tensor) -> Weight:
    weight = _weights.get(int(handle))
    if weight is None:
        raise UsageError("this graph reads an offloaded weight that is gone: run the model again")
    return weight


def is_real(handle: torch.Tensor) -> bool:
    return type(handle) is torch.Tensor and handle.is_cpu and not is_functional_tensor(handle)
