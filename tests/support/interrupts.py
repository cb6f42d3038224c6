"""Ctrl-C at a chosen moment."""

import contextlib
import itertools
import sys

import torch

GENERATOR = 0x20


@contextlib.contextmanager
def interrupt_at(count):
    """Python raises KeyboardInterrupt as a function begins or returns. This is that many later,
    among aimdo's functions and the context managers that those use."""
    events = itertools.count()

    def is_ours(frame):
        return "aimdo_core" in frame.f_code.co_filename

    def profile(frame, event, argument):
        code = frame.f_code
        # Those of a generator or of a lock's exit are not places where a signal is checked for.
        if event not in ("call", "return") or code.co_flags & GENERATOR:
            return
        is_managed = code.co_name in ("__enter__", "__exit__") and is_ours(frame.f_back)
        if (is_ours(frame) or is_managed or code.co_name == "native_call") and next(
            events
        ) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def torchs_modes():
    """This thread's."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        *map(str, keys),
    )
