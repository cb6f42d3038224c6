"""Keeps torch.compile out of the code that leases weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from aimdo_core.base import patching

from .internals import FrameAction, FrameStrategy, frame_compiler, set_frame_strategy

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _skipping(function: _Function, for_callees: Any) -> _Function:
    set_frame_strategy(function.__code__, FrameStrategy(FrameAction.SKIP, for_callees))
    return function


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which takes seconds to import and adds to every call."""
    return _skipping(function, FrameAction.SKIP)


def starts_no_graph(function: _Function) -> _Function:
    """For our wrappers. Graphs must begin where the plain model's do, or they fuse differently."""
    return _skipping(function, FrameAction.DEFAULT)


starts_no_graph(patching.wrap(print, print)[0])  # every patched function has the same code


@starts_no_graph
def may_be_compiled() -> bool:
    """Whether the plain model's code would be compiled here, so that no fast path may skip it."""
    return torch.compiler.is_dynamo_compiling() or frame_compiler() is not None
