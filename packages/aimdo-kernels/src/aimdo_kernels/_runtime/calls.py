"""How an operation is checked and launched.

Each is written as a function that checks its arguments, and returns another that does the work.
So a registry can ask whether we would serve a call, at no risk of running it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar

import torch

from aimdo_core.base.errors import UsageError
from aimdo_core.tensor import launching
from aimdo_core.tensor.identity import own_class
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.plain_tensors import bare

from . import launch_cache
from .targets import INTERPRETED
from .withdrawing import start, withdrawable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # by comfy-kitchen's codes for them
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
DEVICE_TYPE = "cpu" if INTERPRETED else "cuda"
# HIP takes fewer than 2**32 threads in a launch, and a program has at most 512.
MAX_PROGRAMS = (1 << 23) - 1
_PLAIN = (torch.Tensor, torch.nn.Parameter, OffloadedTensor)
_ON_THIS_DEVICE = nullcontext()

plans: dict[str, Callable[..., Callable[[], Any]]] = {}


class Declined(UsageError):
    """No kernel takes these arguments."""


def operation(
    plan: Callable[Arguments, Callable[[], Result]],
) -> Callable[Arguments, Result]:
    plans[plan.__name__] = planner = functools.wraps(plan)(launch_cache.cached(withdrawable(plan)))

    @functools.wraps(plan)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            work: Callable[[], Result] = planner(*args, **kwargs)
        except Declined as reason:
            raise UsageError(f"{plan.__name__} cannot take this call: {reason}") from None
        return work()

    return run


def need(condition: object, requirement: str) -> None:
    if not condition:
        raise Declined(requirement)


def need_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise Declined(f"{name} is {dtype}, and must be one of {', '.join(map(str, dtypes))}")


def need_tensor(
    name: str, tensor: Any, dtypes: Collection[torch.dtype], beside: torch.Tensor | None = None
) -> None:
    if type(tensor) not in _PLAIN and not (isinstance(tensor, torch.Tensor) and own_class(tensor)):
        raise Declined(f"{name} is a {type(tensor).__name__}, and must be a tensor with memory")
    need_dtype(name, tensor.dtype, dtypes)
    device = tensor.device
    if device.type != DEVICE_TYPE or (beside is not None and device != beside.device):
        raise Declined(f"{name} is on {device}, and all tensors must be on one GPU")
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_neg():
        raise Declined(f"{name} must be a dense tensor that is not empty")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Declined(f"{name} requires gradients, and kernels give none: use torch.no_grad()")


def need_programs(count: int) -> None:
    need(count <= MAX_PROGRAMS, "it has more rows than one launch can take: split it")


def broadcasts_to(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, whole) for size, whole in pairs)


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def noise_for(shape: torch.Size, x: torch.Tensor, seed: int | None) -> torch.Tensor | None:
    """That of stochastic rounding, which a seed above 0 asks for."""
    if not seed or seed < 0:
        return None
    generator = torch.Generator(x.device).manual_seed(seed)
    return torch.rand(shape, dtype=x.dtype, device=x.device, generator=generator)


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """The first argument is a tensor. Offloaded ones are leased, and must only be read.

    With no programs, it only compiles and loads the kernel.
    """
    device = arguments[0].device
    given = [bare(each) if isinstance(each, torch.Tensor) else each for each in arguments]
    is_current = device.type == "cpu" or device.index == torch.cuda.current_device()
    with _ON_THIS_DEVICE if is_current else torch.cuda.device(device):
        # A fused multiply and add would skip a rounding that the reference makes.
        built = launching.launch(start, kernel, programs, *given, enable_fp_fusion=False, **options)
    if programs:
        launch_cache.note_launch(built if is_current else None, programs, given)
