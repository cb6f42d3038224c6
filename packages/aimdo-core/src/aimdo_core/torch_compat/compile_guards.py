"""Keeps torch.compile out of the code that leases weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def _skipping(function: _Function, for_callees: Any) -> _Function:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, for_callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which takes seconds to import and adds to every call."""
    return _skipping(function, _frames._FrameAction.SKIP)


def starts_no_graph(function: _Function) -> _Function:
    """For our wrappers. Graphs must begin where the plain model's do, or they fuse differently."""
    return _skipping(function, _frames._FrameAction.DEFAULT)
