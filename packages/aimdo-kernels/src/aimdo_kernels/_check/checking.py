"""Compares each operation with its reference: comfy-kitchen's eager back end, or gguf's."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aimdo_core.torch_compat.triton_support import summary_of

from .._integrations import kitchen
from .._integrations.fallbacks import OUTSIDE_THE_REGISTRY, package_for
from .._ops.gemm import NAMES as PRODUCTS
from .._runtime.calls import plans
from .cases import SIZES, Case, cases_of

# The size of the difference, over that of the reference's result.
TOLERANCE = 0.01
# Where the activations are quantised after sums or exponentials, a code may go either way.
ROUGH_TOLERANCE = 0.03


class Outcome(NamedTuple):
    label: str
    ok: bool | None  # None if there is no reference
    detail: str


def tolerance_of(name: str, arguments: dict[str, Any]) -> float:
    if name == "int8_linear":
        is_prepared = arguments.get("convrot") or arguments.get("input_act")
        return ROUGH_TOLERANCE if is_prepared else TOLERANCE
    if name.startswith("dequantize") and "convrot" in name:
        return TOLERANCE
    if "convrot" in name or "rotate" in name:
        return ROUGH_TOLERANCE
    return TOLERANCE if name in PRODUCTS or "rope" in name or "adaln" in name else 0


def reference_for(name: str) -> Callable[..., Any]:
    if name in OUTSIDE_THE_REGISTRY:
        return OUTSIDE_THE_REGISTRY[name]
    return kitchen.module().registry.get_implementation(name, backend="eager")  # type: ignore[no-any-return]


def _numbers(name: str, result: Any) -> list[Tensor]:
    first, *rest = result if isinstance(result, tuple) else (result,)
    if name == "quantize_convrot_w4a4_weight":
        first = torch.stack([first << 4 >> 4, first >> 4])
    return [first, *rest]


def difference(name: str, ours: Any, theirs: Any) -> float:
    """0 if they are equal, where NaN equals NaN. Infinite if they are not even alike."""
    worst = 0.0
    for a, b in zip(_numbers(name, ours), _numbers(name, theirs), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return float("inf")
        a, b = a.double(), b.double()
        is_same = (a == b) | (a.isnan() & b.isnan())
        if not is_same.all():
            error = (a - b)[~is_same].norm() / b[b.isfinite()].norm()
            worst = max(worst, float(error.nan_to_num(float("inf"), float("inf"))))
    return worst


def copied(arguments: dict[str, Any]) -> dict[str, Any]:
    """Some operations work in place."""
    return {
        key: each.clone() if isinstance(each, Tensor) else each for key, each in arguments.items()
    }


def check(case: Case) -> Outcome:
    name, arguments = case.name, case.arguments
    if name == "dequantize_gguf":
        arguments = arguments | {"compute_dtype": torch.float32}
    try:
        ours = plans[name](**copied(arguments))()
        if not find_spec(package := package_for(name)):
            return Outcome(case.label, None, f"it runs; to check it, install {package}")
        error = difference(name, ours, reference_for(name)(**copied(arguments)))
    except Exception as failure:  # Triton's compilers and loaders raise every kind
        return Outcome(case.label, False, summary_of(failure))
    most = tolerance_of(name, arguments)
    detail = f"differs by {error:.1e}, where {most:g} is allowed" if error else "exact"
    return Outcome(case.label, error <= most, detail)


def check_all(names: tuple[str, ...], device: torch.device) -> Iterator[Outcome]:
    for name in names:
        yield from map(check, cases_of(name, SIZES["small"], device))
