"""Withdraws the calls that need a kernel which Triton cannot compile or load.

Triton remembers no failure, and would compile again in every call.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from aimdo_core.base.errors import AimdoError, BackendError, warn_once
from aimdo_core.torch_compat.triton_support import REMEDY, refusal, summary_of, triton_version

from . import targets

Work = Callable[[], Any]

# For each operation, the variants that failed, and the arguments of their errors.
withdrawn: dict[str, dict[object, tuple[str, str]]] = {}
_warnings: dict[str, str] = {}


class Withdrawn(BackendError):
    """Its arguments are what failed and why. The call has changed none of its tensors."""

    def __str__(self) -> str:
        return "{} ({})".format(*self.args)

    def warn(self) -> None:
        """Once for each kernel and target, however many of its variants fail."""
        warning = f"{self}, so the next back end serves the calls that need it. {REMEDY}"
        warn_once(_warnings.setdefault(self.args[0], warning))


def start(kernel: Any, programs: int, /, *arguments: Any, **options: Any) -> Any:
    """Triton's own launch, which compiles and loads the kernel if need be."""
    target = targets.target_of(arguments[0].device).name
    if reason := refusal(target):
        raise Withdrawn(f"no kernel is compiled for {target}", reason)
    try:
        return kernel[programs,](*arguments, **options)
    except (AimdoError, MemoryError, torch.OutOfMemoryError):  # no fault of the kernel's
        raise
    except Exception as error:  # Triton's compilers and loaders raise every kind
        what = f"Triton {triton_version()} cannot compile or load the kernel {kernel.fn.__name__}"
        raise Withdrawn(f"{what} for {target}", summary_of(error)) from error


def by_name(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _kind_of(parameter: str, value: object) -> object:
    """Leaves out what differs from layer to layer: sizes, factors and seeds."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device
    if parameter == "stochastic_rounding":
        return bool(value)
    return float if isinstance(value, float) else repr(value)


def withdrawable(plan: Callable[..., Work]) -> Callable[..., Work]:
    """Once a call has failed, planning one with the same dtypes and options raises its error."""
    name = plan.__name__

    def plan_unless_withdrawn(*args: Any, **kwargs: Any) -> Work:
        def variant() -> object:
            return tuple(_kind_of(*each) for each in by_name(plan, args, kwargs).items())

        def run() -> Any:
            try:
                return work()
            except Withdrawn as error:
                withdrawn.setdefault(name, {})[variant()] = error.args
                raise

        work = plan(*args, **kwargs)
        if name in withdrawn and (reason := withdrawn[name].get(variant())):
            raise Withdrawn(*reason)
        return run

    return plan_unless_withdrawn
