"""Tries Triton out, and knows every operation."""

from collections.abc import Sequence

import torch
import triton
from triton.backends.compiler import GPUTarget

from ._ops import adaln, gguf, integers, products, rope_names, tensorwise
from ._runtime.calls import DEVICE_TYPE, plans
from ._runtime.targets import INTERPRETED, Target

MODULES = (adaln, tensorwise, gguf, integers, products, rope_names)


def triton_target(target: Target) -> GPUTarget:
    if target.is_amd:
        return GPUTarget("hip", target.name, 64 if target.name.startswith("gfx9") else 32)
    return GPUTarget("cuda", target.capability, 32)


def try_out(targets: Sequence[Target]) -> None:
    """Launches only on the current GPU, since that takes memory on it."""
    signature = {"x": "*fp32", "out": "*i32", "count": "i32"}
    for target in () if INTERPRETED else targets:
        source = triton.compiler.ASTSource(tensorwise.largest, signature)
        triton.compile(source, triton_target(target), {"num_warps": 8})
    x = torch.tensor([-254.0, 10.0], dtype=torch.float32, device=DEVICE_TYPE)
    if (codes := tensorwise.quantize_int8_tensorwise(x)[0].tolist()) != [-127, 5]:
        raise RuntimeError(f"a kernel gave {codes}")


def operations_on(targets: Sequence[Target]) -> tuple[str, ...]:
    has_products = all(target.has_products for target in targets)
    return tuple(name for name in sorted(plans) if has_products or name not in products.NAMES)


def function(name: str) -> object:
    return next(getattr(module, name) for module in MODULES if hasattr(module, name))
