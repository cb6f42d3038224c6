"""Keeps torch.compile out of the code that leases weights."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which takes seconds to import and adds to every call."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function
