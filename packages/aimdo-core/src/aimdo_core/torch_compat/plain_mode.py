"""Keeps the calling thread's modes away from the torch code that packs, unpacks and derives."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import internals

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_KEYS = (internals.DispatchKey.AutocastCPU, internals.DispatchKey.AutocastCUDA)
_AUTOCAST = internals.DispatchKeySet(_KEYS[0]) | internals.DispatchKeySet(_KEYS[1])


def in_plain_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """What it makes outlives the caller's modes, and other threads write to it. Autocast needs no
    care, since all of it is integers. A default device is a function mode.

    Not a context manager: base/interrupts.py says why."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with internals.without_python_dispatch(), internals.inference_mode(False):
            return function(*args, **kwargs)

    return functools.wraps(function)(_unobserved(call))


def in_fixed_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For code that must give the same bits whoever calls it, and that may use tensor subclasses.
    What it makes are inference tensors."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with internals.excluding_dispatch_keys(_AUTOCAST), internals.inference_mode(True):
            return function(*args, **kwargs)

    return functools.wraps(function)(_unobserved(call))


def _unobserved(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        trace = internals.jit_trace_state()
        try:
            if trace:
                internals.set_jit_trace_state(None)
            with internals.without_function_modes(), internals.without_transforms():
                return function(*args, **kwargs)
        finally:
            if trace:
                internals.set_jit_trace_state(trace)

    return call
