"""bitsandbytes' layers. The 8-bit one ends every call by assigning its weight to itself.

The compiler cannot trace that for an offloaded weight, so it is shown the call without it.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.modules.fast_paths import register
from aimdo_core.modules.quantised_layers import only_reading
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.compile_guards import starts_no_graph

Forward = Callable[..., torch.Tensor]


def _without_assignment(stock: Forward, layer: Any, x: torch.Tensor) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return stock(layer, x)
    if layer.state.CB is None:
        layer.state.CB, layer.state.SCB = layer.weight.CB, layer.weight.SCB
    layer.state.is_training = layer.training
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return sys.modules["bitsandbytes"].matmul(x, layer.weight, bias=bias, state=layer.state)


@starts_no_graph
def _forward(stock: Forward, layer: Any, x: torch.Tensor) -> Any:
    codes = layer.weight.CB if layer.state.CB is None else layer.state.CB
    if isinstance(codes, OffloadedTensor) and not layer.state.has_fp16_weights:
        return _without_assignment(stock, layer, x)
    return stock(layer, x)


def _keeps_its_packing(layer: Any) -> bool:
    """On some CPUs a call repacks the weight."""
    return not (getattr(layer, "support_avx512bf16_for_cpu", False) and layer.weight.is_cpu)


register("bitsandbytes.nn.modules:Linear4bit.forward", only_reading(_keeps_its_packing))
PATCHES = (Patch("bitsandbytes:nn.Linear8bitLt.forward", _forward),)
