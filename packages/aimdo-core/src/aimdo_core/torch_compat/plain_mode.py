"""Keeps the calling thread's modes away from the torch code that packs and unpacks."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_plain_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """What it makes outlives the caller's modes, and other threads write to it. Autocast needs no
    care, since all of it is integers. A default device is a function mode.

    Not a context manager: base/interrupts.py says why."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        trace = internals.jit_trace_state()
        try:
            if trace:
                internals.set_jit_trace_state(None)
            with (
                internals.without_function_modes(),
                internals.without_python_dispatch(),
                internals.without_transforms(),
                internals.inference_mode(False),
            ):
                return function(*args, **kwargs)
        finally:
            if trace:
                internals.set_jit_trace_state(trace)

    return call
