"""The operations as users and comfy-kitchen call them: a withdrawn call is served by another."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from aimdo_core.base.errors import BackendError
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.triton_support import REMEDY

from .. import _ops
from .._runtime.withdrawing import Withdrawn, by_name


def _fp8_product(
    input: Tensor,
    weight: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """torch has none for most of the GPUs that ours is for."""
    product = input.float() @ weight.float() * (scale_a * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def _gguf_values(data: Tensor, kind: str, dtype: torch.dtype, compute_dtype: torch.dtype) -> Tensor:
    gguf = import_module("gguf")
    values = gguf.dequantize(data.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[kind])
    return torch.as_tensor(values, dtype=compute_dtype).to(data.device, dtype)


# For the operations that comfy-kitchen's registry lacks.
OUTSIDE_THE_REGISTRY: dict[str, Callable[..., Any]] = {
    "dequantize_gguf": _gguf_values,
    "scaled_mm_v2": _fp8_product,
}


def package_for(name: str) -> str:
    """The one that can serve this operation without us."""
    return {"dequantize_gguf": "gguf", "scaled_mm_v2": "torch"}.get(name, "comfy_kitchen")


def _next_back_end(name: str, arguments: dict[str, Any]) -> Any:
    if name in OUTSIDE_THE_REGISTRY:
        return OUTSIDE_THE_REGISTRY[name]
    # Ours declines by now, if it is registered.
    return import_module("comfy_kitchen").registry.get_implementation(name, kwargs=arguments)


@functools.cache
def function(name: str) -> Callable[..., Any]:
    ours: Any = _ops.function(name)

    @never_compiled  # or a kernel could fail in the compiler, where nothing falls back
    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except Withdrawn as error:
            if not find_spec(package := package_for(name)):
                raise BackendError(
                    f"{error}. {REMEDY} Or install {package} to serve it."
                ) from error
            error.warn()
        # By here the error is gone, and with it what the failed call allocated.
        arguments = by_name(ours, args, kwargs)
        return _next_back_end(name, arguments)(**arguments)

    call.__module__ = "aimdo_kernels"  # where pickle will find it
    return call
