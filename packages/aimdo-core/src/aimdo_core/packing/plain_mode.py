"""Keeps the calling thread's modes away from the torch code that packs and widens."""

import contextlib
from collections.abc import Iterator

import torch

from aimdo_core.torch_compat import internals


@contextlib.contextmanager
def plain_mode() -> Iterator[None]:
    """What is made here outlives the caller's modes, and other threads write to it. Autocast needs
    no care, since all of it is integers. A default device is a function mode."""
    trace = internals.jit_trace_state()
    try:
        if trace:
            internals.set_jit_trace_state(None)
        with (
            internals.without_function_modes(),
            internals.without_python_dispatch(),
            internals.without_transforms(),
            torch.inference_mode(False),
        ):
            yield
    finally:
        if trace:
            internals.set_jit_trace_state(trace)
