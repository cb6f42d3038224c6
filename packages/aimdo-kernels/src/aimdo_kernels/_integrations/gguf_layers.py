"""Has diffusers' and ComfyUI-GGUF's layers dequantise with our kernel."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.base.patching import Patch
from aimdo_core.torch_compat.plain_tensors import bare
from aimdo_core.training import saving_hooks

from .._runtime.calls import Declined, plans
from .._runtime.withdrawing import Withdrawn


def _dequantised(data: Any, kind: Any, *dtypes: Any) -> torch.Tensor | None:
    """None where the library's own code should run. The compiler fuses that, and a backward pass
    can run it again, where it would have to keep the kernel's result."""
    if kind is None or torch.compiler.is_compiling() or saving_hooks.are_on():
        return None
    try:
        return plans["dequantize_gguf"](bare(data), kind.name, *dtypes)()  # type: ignore[no-any-return]
    except Declined:
        return None
    except Withdrawn as error:
        error.warn()
        return None


def _diffusers_forward(stock: Callable[..., Any], layer: Any, inputs: torch.Tensor) -> Any:
    data, dtype = layer.weight, layer.compute_dtype
    weight = _dequantised(data, getattr(data, "quant_type", None), dtype)
    if weight is None:
        return stock(layer, inputs)
    return nn.functional.linear(
        inputs, weight, None if layer.bias is None else layer.bias.to(dtype)
    )


def _add_on_dequantise(
    stock: Callable[..., Any], tensor: Any, dtype: Any = None, dequant_dtype: Any = None
) -> Any:
    inner = (dtype if dequant_dtype == "target" else dequant_dtype) or torch.float16
    weight = _dequantised(tensor, getattr(tensor, "tensor_type", None), dtype or inner, inner)
    return stock(tensor, dtype, dequant_dtype) if weight is None else weight.view(tensor.shape)


def patches() -> list[Patch]:
    # ComfyUI names an add-on's modules after its folder.
    modules = sys.modules.copy().items()
    add_ons = [name for name, module in modules if "GGMLLayer" in getattr(module, "__dict__", ())]
    return [
        Patch("diffusers.quantizers.gguf.utils:GGUFLinear.forward_native", _diffusers_forward),
        *(Patch(f"{name}:dequantize_tensor", _add_on_dequantise) for name in add_ons),
    ]
