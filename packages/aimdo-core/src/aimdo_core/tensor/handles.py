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

_weights = weakref.WeakValueDictionary[int, Weight]()
_serials = itertools.count()


def handle_of(weight: Weight) -> torch.Tensor:
    if weight.handle is None:
        serial = next(_serials)
        _weights[serial] = weight
        with inference_mode(False), without_tracing_modes():
            weight.handle = torch.tensor([serial], device="cpu")
    return weight.handle


def weight_of(handle: torch.Tensor) -> Weight:
    weight = _weights.get(int(handle))
    if weight is None:
        raise UsageError("this graph reads an offloaded weight that is gone: run the model again")
    return weight


def is_real(handle: torch.Tensor) -> bool:
    return type(handle) is torch.Tensor and handle.is_cpu and not is_functional_tensor(handle)
