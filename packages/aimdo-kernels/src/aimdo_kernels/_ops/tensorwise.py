"""Quantisers with one scale for a whole tensor."""

import math
from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from aimdo_core.torch_compat.triton_floats import bits_of, float_of, jit, read, rounded, write

from .._runtime import targets
from .._runtime.calls import (
    FLOATS,
    FP8,
    ceil_div,
    launch,
    need,
    need_dtype,
    need_programs,
    need_tensor,
    noise_for,
    operation,
)
from .._runtime.launch_cache import tracked, tracked_zero
from .numerics import decode_fp8, encode_fp8, magnitude_bits, mantissa_of
from .rowwise import codes_of, int8_divisor, int8_scale

ELEMENTS, WARPS = 4096, 8
BLOCK, LOG2_E = tl.constexpr(ELEMENTS), tl.constexpr(math.log2(math.e))


@jit
def _block(count: tl.tensor) -> tl.tensor:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < count


@jit
def to_fp8(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    MANTISSA: tl.constexpr,
    IN_PTX: tl.constexpr,
) -> None:
    T: tl.constexpr = x.dtype.element_ty
    at, mask = _block(count)
    factor = rounded(tl.div_rn(1.0, tl.load(scale)), T)
    tl.store(out + at, encode_fp8(rounded(read(x + at, mask) * factor, T), MANTISSA, IN_PTX), mask)


@jit
def from_fp8(
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    MANTISSA: tl.constexpr,
    IN_PTX: tl.constexpr,
) -> None:
    at, mask = _block(count)
    values = decode_fp8(tl.load(x + at, mask, 0), MANTISSA).to(tl.float32)
    write(out + at, values * rounded(tl.load(scale), out.dtype.element_ty), mask)


@jit
def to_fp8_stochastic(
    x: tl.tensor,
    rng: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    MANTISSA: tl.constexpr,
    IN_PTX: tl.constexpr,
) -> None:
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    STEPS: tl.constexpr = 1 << MANTISSA
    at, mask = _block(count)
    values = rounded(read(x + at, mask), tl.float16)
    size = tl.abs(values)
    # The reference's logarithm is in float16, where it can round up to that of the next power of 2.
    above = (bits_of(size) >> 23) - 126
    shortfall = 1 - float_of(bits_of(size) & 0x7FFFFF | 0x3F000000)
    rounds_up = rounded(above - shortfall * LOG2_E, tl.float16) == above
    exponent = tl.minimum(above - 1 + rounds_up.to(tl.int32), BIAS + 1)
    one, exponent = tl.where(exponent > -BIAS, 1.0, 0.0), tl.maximum(exponent, 1 - BIAS)
    steps = (size * float_of(127 - exponent << 23) - one) * STEPS
    chance = tl.load(rng + at, mask, 0).to(tl.float32) * (1 / 256)
    steps = tl.floor(rounded(steps + chance, tl.float16))
    size = float_of(127 + exponent << 23) * (one + steps * (1 / STEPS))
    if MANTISSA == 2:  # that power is infinite in float16
        size = tl.where(exponent > BIAS, float("nan"), size)
    tl.store(out + at, encode_fp8(size * tl.where(values < 0, -1.0, 1.0), MANTISSA, IN_PTX), mask)


@jit
def absmax(x: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at, mask = _block(count)
    tl.atomic_max(out, tl.max(magnitude_bits(read(x + at, mask))), sem="relaxed")


@jit
def to_int8(
    x: tl.tensor,
    noise: tl.tensor,
    most: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
) -> None:
    T: tl.constexpr = x.dtype.element_ty
    at, mask = _block(count)
    if most is None:
        step = tl.load(scale)
    else:
        step = int8_scale(float_of(tl.load(most)))
        tl.store(scale, step, tl.program_id(0) == 0)
    codes = codes_of(read(x + at, mask), int8_divisor(step, T), noise, at, mask, T, 8)
    tl.store(out + at, codes, mask)


def _need_scale(scale: Tensor, x: Tensor) -> None:
    need_tensor("scale", scale, [torch.float32], x)
    need(scale.numel() == 1 and scale.ndim <= x.ndim, "scale must be a single number")


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    """So that a kernel can go through both as flat memory. `model` is dense."""
    if tensor.stride() == model.stride():
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)


def _programs(x: Tensor) -> int:
    need_programs(programs := ceil_div(x.numel(), ELEMENTS))
    return programs


def _plan_fp8(
    kernel: object, x: Tensor, other: Callable[[Tensor], Tensor], fp8: torch.dtype, to: torch.dtype
) -> Callable[[], Tensor]:
    programs, in_ptx = _programs(x), targets.target_of(x.device).capability >= 89

    def run() -> Tensor:
        out = tracked(torch.empty_like(x, dtype=to))
        source, target = (
            each.view(torch.uint8) if each.dtype in FP8 else each
            for each in (_laid_out_as(out, x), out)
        )
        constants = (mantissa_of(fp8), in_ptx)
        launch(kernel, programs, source, other(out), target, x.numel(), *constants, num_warps=WARPS)
        return out

    return run


@operation
def quantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn
) -> Callable[[], Tensor]:
    """`x / scale`, saturating."""
    need_tensor("x", x, FLOATS)
    _need_scale(scale, x)
    need_dtype("output_type", output_type, FP8)
    return _plan_fp8(to_fp8, x, lambda out: scale, output_type, output_type)


@operation
def dequantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16
) -> Callable[[], Tensor]:
    """`x * scale`."""
    need_tensor("x", x, FP8)
    _need_scale(scale, x)
    need_dtype("output_type", output_type, FLOATS)
    return _plan_fp8(from_fp8, x, lambda out: scale, x.dtype, output_type)


@operation
def stochastic_rounding_fp8(
    x: Tensor, rng: Tensor, output_type: torch.dtype = torch.float8_e4m3fn
) -> Callable[[], Tensor]:
    """Adds `rng / 256` of a step to each magnitude, and rounds down. `rng` is left as it is."""
    need_tensor("x", x, FLOATS)
    need_tensor("rng", rng, [torch.uint8], x)
    need(rng.shape == x.shape, "rng must have the shape of x")
    need_dtype("output_type", output_type, FP8)
    return _plan_fp8(
        to_fp8_stochastic, x, lambda out: _laid_out_as(out, rng), output_type, output_type
    )


@operation
def quantize_int8_tensorwise(
    x: Tensor, scale: Tensor | float | str | None = None, stochastic_rounding: int | None = 0
) -> Callable[[], tuple[Tensor, Tensor]]:
    """Returns the codes and the scale, which is worked out if it is None or "recalculate"."""
    need_tensor("x", x, FLOATS)
    if isinstance(scale, Tensor):
        _need_scale(scale, x)
    else:
        is_known = scale in (None, "recalculate") or isinstance(scale, (int, float))
        need(is_known, 'scale must be a number, None or "recalculate"')
    programs = _programs(x)

    def run() -> tuple[Tensor, Tensor]:
        out, most = tracked(torch.empty_like(x, dtype=torch.int8)), None
        values, noise = _laid_out_as(out, x), noise_for(x.shape, x, stochastic_rounding)
        if scale is None or isinstance(scale, str):
            step = tracked(torch.empty((), dtype=torch.float32, device=x.device))
            most = tracked_zero(torch.int32, x.device)
            launch(absmax, programs, values, most, x.numel(), num_warps=WARPS)
        else:
            step = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
        noise = None if noise is None else _laid_out_as(out, noise)
        launch(to_int8, programs, values, noise, most, step, out, x.numel(), num_warps=WARPS)
        return out, step

    return run
