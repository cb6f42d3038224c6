"""All that we know of comfy-kitchen: its registry, and the fp8 product that goes round it."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from aimdo_core.base.patching import Patch, install

from .._runtime import targets
from .._runtime.withdrawing import Withdrawn
from .._support import Support

NAME = "aimdo"
FP8_PRODUCT = "scaled_mm_v2"
# On these, every operation measured faster than the other back ends', but for fp8's conversions.
FASTEST_ON = {"sm_90"}
Work = Callable[[], Any]


@functools.cache  # every call that the registry routes comes here
def module(name: str = "") -> Any:
    return importlib.import_module(f"comfy_kitchen.{name}".rstrip("."))


def plan(name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Work | str:
    """The work, or why we decline it."""
    if torch.compiler.is_compiling():
        return "torch.compile is tracing"
    from .._runtime.calls import Declined, plans

    try:
        return plans[name](*args, **kwargs)
    except (Declined, TypeError) as reason:  # a later version may pass more arguments
        return str(reason)
    except Withdrawn as error:
        error.warn()
        return str(error)


def _is_no_faster(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Than a back end that ranks below ours, unless ours is asked for."""
    if not name.endswith("_fp8"):
        return False
    registry = module().registry
    priority, _, _, preferred = registry.selection_state()
    below = priority[priority.index(NAME) + 1 :] if NAME in priority and preferred != NAME else ()
    return any(
        other != "eager" and registry.validate_backend_for_call(other, name, kwargs).success
        for other in below
    )


def _rule(name: str, kwargs: Mapping[str, Any]) -> Any:
    result = module("constraints").ValidationResult
    work = "another is as fast" if _is_no_faster(name, kwargs) else plan(name, (), kwargs)
    return result.fail("call", work) if isinstance(work, str) else result.ok()


def hip_multiplies_on(device: torch.device) -> bool:
    has_matrix_unit = targets.target_of(device).family is targets.Family.RDNA3
    return has_matrix_unit and bool(module().registry.is_available("hip"))


def _should_multiply(device: torch.device) -> bool:
    """Where nothing else does so in fp8, or where we are asked for."""
    registry = module().registry
    if not registry.is_available(NAME) or device not in targets.devices():
        return False
    target, preferred = targets.target_of(device), registry.selection_state()[3]
    return bool(
        preferred == NAME or not (preferred or target.multiplies_fp8 or hip_multiplies_on(device))
    )


def _multiply_fp8(stock: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    work = plan(FP8_PRODUCT, (input, *args), kwargs) if _should_multiply(input.device) else ""
    if not isinstance(work, str):
        try:
            return work()
        except Withdrawn as error:
            error.warn()
    return stock(input, *args, **kwargs)


def register(support: Support) -> None:
    registry = module().registry
    if support.reason:
        registry.mark_unavailable(NAME, support.reason)
        return
    from . import fallbacks

    names = [name for name in support.operations if name not in (FP8_PRODUCT, "dequantize_gguf")]
    constrain = module("constraints").FunctionConstraints
    registry.register(
        NAME,
        SimpleNamespace(**{name: fallbacks.function(name) for name in names}),
        {name: constrain(call_rules=(functools.partial(_rule, name),)) for name in names},
    )
    priority = list(registry.selection_state()[0])
    if NAME not in priority:
        above_eager = [*priority, "eager"].index("eager")
        priority.insert(0 if FASTEST_ON.issuperset(support.targets) else above_eager, NAME)
        registry.set_priority(priority)
    if FP8_PRODUCT in support.operations:
        install([Patch(f"comfy_kitchen.tensor.fp8:{FP8_PRODUCT}", _multiply_fp8)])
