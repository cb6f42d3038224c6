"""A norm of the last axis, and its modulation."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from aimdo_core.torch_compat.triton_floats import jit, read, rounded, write

from .._runtime.calls import (
    FLOATS,
    broadcasts_to,
    launch,
    need,
    need_programs,
    need_tensor,
    operation,
    power_of_two,
)
from .._runtime.launch_cache import tracked

# A row stays in registers.
MAX_WIDTH = 16384
AXES, ELEMENTS_PER_WARP = 3, 512


@jit
def modulate(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    x_2: tl.tensor,
    scale_0: tl.tensor,
    scale_1: tl.tensor,
    scale_2: tl.tensor,
    shift_0: tl.tensor,
    shift_1: tl.tensor,
    shift_2: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    T: tl.constexpr = x.dtype.element_ty
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    i, j = (row // inner // middle).to(tl.int64), (row // inner % middle).to(tl.int64)
    k, mask = (row % inner).to(tl.int64), at < WIDTH
    values = read(x + i * x_0 + j * x_1 + k * x_2 + at, mask)
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    values = rounded(values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon), T)
    gain = rounded(1 + read(scale + i * scale_0 + j * scale_1 + k * scale_2 + at, mask), T)
    offset = read(shift + i * shift_0 + j * shift_1 + k * shift_2 + at, mask)
    write(out + row.to(tl.int64) * WIDTH + at, rounded(values * gain, T) + offset, mask)


def _leading_axes(tensors: list[Tensor]) -> list[list[int]]:
    """For each, its size and every tensor's stride. Neighbours are merged where all allow it."""
    axes: list[list[int]] = []
    for axis, size in enumerate(tensors[0].shape[:-1]):
        strides = [tensor.stride(axis) for tensor in tensors]
        if axes and axes[-1][1:] == [size * stride for stride in strides]:
            axes[-1] = [axes[-1][0] * size, *strides]
        elif size > 1:
            axes.append([size, *strides])
    return axes


def _plan(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float, centred: bool
) -> Callable[[], Tensor]:
    need_tensor("x", x, FLOATS)
    need(x.ndim >= 1 and x.shape[-1] <= MAX_WIDTH, "x must have rows of at most 16384")
    need(isinstance(eps, (int, float)), "eps must be a number")
    for name, tensor in (("scale", scale), ("shift", shift)):
        need_tensor(name, tensor, [x.dtype], x)
        need(broadcasts_to(tensor, x.shape), f"{name} must broadcast to the shape of x")
    width, block = x.shape[-1], power_of_two(x.shape[-1])
    need_programs(rows := x.numel() // width)

    def run() -> Tensor:
        tensors = [each.expand(*each.shape[:-1], width) for each in (x, scale, shift)]
        tensors = [(t if t.stride(-1) == 1 else t.contiguous()).expand(x.shape) for t in tensors]
        if len(axes := _leading_axes(tensors)) > AXES:
            axes = _leading_axes(tensors := [each.contiguous() for each in tensors])
        sizes, *strides = zip(*[[1, 0, 0, 0]] * (AXES - len(axes)), *axes, strict=True)
        out = tracked(torch.empty(x.shape, dtype=x.dtype, device=x.device))
        launch(
            modulate,
            rows,
            *(*tensors, out, float(eps), *sizes[1:]),
            *(stride for each in strides for stride in each),
            *(width, block, centred),
            num_warps=min(16, max(1, block // ELEMENTS_PER_WARP)),
        )
        return out

    return run


@operation
def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Callable[[], Tensor]:
    """`layer_norm(x) * (1 + scale) + shift`."""
    return _plan(x, scale, shift, eps, centred=True)


@operation
def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Callable[[], Tensor]:
    """`rms_norm(x) * (1 + scale) + shift`."""
    return _plan(x, scale, shift, eps, centred=False)
