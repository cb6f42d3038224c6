"""Quantisers with a scale for each row: an activation, ConvRot's rotation, and 8 or 4 bits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from aimdo_core.torch_compat.triton_floats import float_of, jit, read, rounded, widen, write

from .._runtime.calls import (
    FLOATS,
    ceil_div,
    launch,
    need,
    need_dtype,
    need_programs,
    need_tensor,
    noise_for,
    operation,
    power_of_two,
)
from .._runtime.launch_cache import replay_only_if, tracked
from .numerics import magnitude_bits, over_number
from .rotation import GROUP_SIZES, LEAST_BLOCK, rotated

# A row stays in registers as a few blocks, so that few lanes idle. Any more of it is read twice.
MAX_BLOCK, KEPT_BLOCKS, ELEMENTS_PER_WARP = 4096, 4, 256
Quantised = Callable[[], tuple[Tensor, Tensor]]
# ConvRot's 4-bit format names a group, though it has one scale for a row.
INT4_GROUP = 64

_is_hadamard: WeakIdKeyDictionary = WeakIdKeyDictionary()


@jit
def int8_scale(most: tl.tensor) -> tl.tensor:
    scale = over_number(most, 127.0)
    return tl.where(scale < 1e-30, 1e-30, scale)


@jit
def int8_divisor(scale: tl.tensor, T: tl.constexpr) -> tl.tensor:
    LEAST_NORMAL: tl.constexpr = 0x38800000 if tl.float16 == T else 0x00800000
    divisor = rounded(scale, T)
    return tl.where(divisor == 0, float_of(tl.full((), LEAST_NORMAL, tl.int32)), divisor)


@jit
def _quotient(x: tl.tensor, divisor: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """That of two bfloat16 numbers is so far from a tie that a reciprocal rounds the same way."""
    if tl.bfloat16 == T:
        lift = tl.where(tl.abs(divisor) < 1e-30, 4294967296.0, 1.0)  # or that could overflow
        quotient = x * lift * tl.div_rn(1.0, divisor * lift)
    else:
        quotient = tl.div_rn(x, divisor)
    return rounded(quotient, T)


@jit
def codes_of(
    x: tl.tensor,
    divisor: tl.tensor,
    noise: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    T: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    LEAST: tl.constexpr = -128.0 if BITS == 8 else -7.0
    MOST: tl.constexpr = 127.0 if BITS == 8 else 7.0
    steps = _quotient(x, divisor, T)
    if noise is not None:
        steps = tl.floor(rounded(steps + read(noise + at, mask), T))
    steps = tl.minimum(tl.maximum(tl.where(steps == steps, steps, 0.0), LEAST), MOST)
    # Adding 1.5 * 2**23 rounds ties to even, and leaves the integer in the low bits.
    return (steps + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the other form cancels, by its series."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 0.01, series, 2 * tl.sigmoid(2 * x) - 1)


@jit
def _prepared(
    x: tl.tensor,
    at: tl.tensor,
    gains: tl.tensor,
    norm: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    T: tl.constexpr = x.dtype.element_ty
    values = read(x + at, at < K)
    if ACTIVATION == "gelu_tanh":
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "rms_norm":
        values = values * norm * rounded(read(gains + at, at < K), T)
    elif ACTIVATION == "swiglu":
        values = rounded(values * tl.sigmoid(values), T) * read(x + K + at, at < K)
    elif ACTIVATION == "situ":
        gate = read(x + K + at, at < K)
        gate = rounded(4 * rounded(_tanh(gate * 0.25), T) * rounded(tl.sigmoid(gate), T), T)
        values = rounded(25 * rounded(_tanh(rounded(over_number(values, 25.0), T)), T), T) * gate
    if ACTIVATION is not None:
        values = rounded(values, T)
    if GROUP > 1:
        values = rounded(rotated(values, GROUP, T), T)
    return values


@jit
def _put(
    values: tl.tensor,
    divisor: tl.tensor,
    noise: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
    BITS: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = values.shape[0]
    at = start + tl.arange(0, BLOCK)
    codes = codes_of(values, divisor, noise, row * K + at, at < K, T, BITS)
    if PACKED:
        low, high = tl.split(tl.reshape(codes, (BLOCK // 2, 2)))
        pair = start // 2 + tl.arange(0, BLOCK // 2)
        tl.store(out + row * (K // 2) + pair, low & 15 | high << 4, pair < K // 2)
    else:
        tl.store(out + row * K + at, codes, at < K)


@jit
def quantise(
    x: tl.tensor,
    gains: tl.tensor,
    noise: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    row_stride: tl.tensor,
    epsilon: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    KEPT: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BITS: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    T: tl.constexpr = x.dtype.element_ty
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += row * row_stride
    norm = 1.0
    if ACTIVATION == "rms_norm":
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, K, BLOCK):
            piece = read(x + start + lanes, start + lanes < K)
            squares += piece * piece
        norm = tl.rsqrt(tl.sum(squares) / K + epsilon)

    kept, sizes = (), tl.zeros((BLOCK,), tl.int32)
    for index in tl.static_range(KEPT):
        values = _prepared(x, index * BLOCK + lanes, gains, norm, K, GROUP, ACTIVATION)
        kept += (values,)  # type: ignore[assignment]
        sizes = tl.maximum(sizes, magnitude_bits(values))
    for start in range(KEPT * BLOCK, K, BLOCK):
        later = _prepared(x, start + lanes, gains, norm, K, GROUP, ACTIVATION)
        sizes = tl.maximum(sizes, magnitude_bits(later))
    most = float_of(tl.max(sizes))
    if BITS == 8:
        scale = int8_scale(most)
        divisor = int8_divisor(scale, T)
    else:
        scale = rounded(over_number(rounded(tl.where(most < 1e-10, 1e-10, most), T), 7.0), T)
        divisor = scale
    tl.store(scales + row, scale)

    for index in tl.static_range(KEPT):
        _put(kept[index], divisor, noise, out, row, index * BLOCK, K, T, BITS, PACKED)
    for start in range(KEPT * BLOCK, K, BLOCK):
        later = _prepared(x, start + lanes, gains, norm, K, GROUP, ACTIVATION)
        _put(later, divisor, noise, out, row, start, K, T, BITS, PACKED)


@jit
def dequantise(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    PER_ROW: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (K + BLOCK - 1) // BLOCK
    row, start = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES * BLOCK
    at = start + tl.arange(0, BLOCK)
    if PACKED:
        pair = tl.program_id(0) % PIECES * (BLOCK // 2) + tl.arange(0, BLOCK // 2)
        pairs = tl.load(codes + row * (K // 2) + pair, pair < K // 2, 0).to(tl.int32)
        # After `tl.interleave`, Triton gets a product of only 16 terms wrong on NVIDIA.
        steps = tl.reshape(pairs[:, None] << (28 - 4 * tl.arange(0, 2))[None, :] >> 28, (BLOCK,))
    else:
        steps = tl.load(codes + row * K + at, at < K, 0)
    values = steps.to(tl.float32)
    if GROUP > 1:
        values = rotated(values, GROUP, tl.bfloat16)
    write(out + row * K + at, values * widen(tl.load(scales + row * PER_ROW)), at < K)


class Activation(NamedTuple):
    name: str | None = None
    gains: Tensor | None = None
    epsilon: float = 0.0

    def width_of(self, x: Tensor) -> int:
        """That of its result."""
        return x.shape[-1] // 2 if self.name in ("swiglu", "situ") else x.shape[-1]


NO_ACTIVATION = Activation()


def _block_for(width: int, group: int | None) -> int:
    return min(max(power_of_two(ceil_div(width, KEPT_BLOCKS)), LEAST_BLOCK, group or 1), MAX_BLOCK)


def need_rows(x: Tensor, width: int, group: int | None = None) -> None:
    need(x.ndim >= 1, "it must have at least one axis")
    need(width < 1 << 30, "its rows are too long")
    if group is not None:
        is_known = isinstance(group, int) and group in GROUP_SIZES
        need(is_known, "the rotation's group size must be a power of 4, up to 4096")
        need(width % group == 0, "the rotation's group size must divide the length of a row")
    need_programs(x.numel() // x.shape[-1] * ceil_div(width, _block_for(width, group)))


def as_matrix(x: Tensor) -> Tensor:
    """With each row in one piece."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def quantise_rows(
    x: Tensor,
    *,
    bits: int = 8,
    packed: bool = False,
    group: int | None = None,
    seed: int | None = 0,
    activation: Activation = NO_ACTIVATION,
) -> tuple[Tensor, Tensor]:
    """A matrix of codes, and a vector of scales."""
    rows, width = as_matrix(x), activation.width_of(x)
    count, block = len(rows), _block_for(width, group)
    out = tracked(torch.empty(count, width // (1 + packed), dtype=torch.int8, device=x.device))
    scales = tracked(torch.empty(count, dtype=torch.float32, device=x.device))
    gains = None if activation.gains is None else activation.gains.contiguous()
    launch(
        *(quantise, count, rows, gains, noise_for(rows.shape, x, seed), out, scales),
        *(rows.stride(0), float(activation.epsilon)),
        *(width, block, min(ceil_div(width, block), KEPT_BLOCKS)),
        *(group or 1, activation.name, bits, packed),
        num_warps=max(1, block // ELEMENTS_PER_WARP),
    )
    return out, scales


def _dequantise_rows(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, group: int | None, *, packed: bool = False
) -> Tensor:
    width = codes.shape[-1] * (1 + packed)
    out = tracked(torch.empty(*codes.shape[:-1], width, dtype=dtype, device=codes.device))
    block = _block_for(width, group)
    launch(
        *(dequantise, out.numel() // width * ceil_div(width, block)),
        *(codes.contiguous(), scales.contiguous(), out),
        *(width, block, group or 1, int(scales.numel() > 1), packed),
        num_warps=max(1, block // (2 * ELEMENTS_PER_WARP)),
    )
    return out


def hadamard(size: int) -> Tensor:
    """ConvRot's rotation, on the host."""
    four, matrix = 0.5 - torch.eye(4, device="cpu").flip(0), torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return matrix


def _is_known_hadamard(h: Tensor) -> bool:
    return h in _is_hadamard and bool(_is_hadamard[h])


def _plan_int8(name: str, x: Tensor, group: int | None, seed: int | None) -> Quantised:
    need_tensor(name, x, FLOATS)
    need_rows(x, x.shape[-1] if x.ndim else 0, group)

    def run() -> tuple[Tensor, Tensor]:
        codes, scales = quantise_rows(x, group=group, seed=seed)
        return codes.view(x.shape), scales.view(*x.shape[:-1], 1)

    return run


@operation
def quantize_int8_rowwise(x: Tensor, stochastic_rounding: int | None = 0) -> Quantised:
    """Returns the codes, and float32 scales `[..., 1]`. A seed above 0 rounds stochastically."""
    return _plan_int8("x", x, None, stochastic_rounding)


@operation
def quantize_int8_convrot_weight(
    weight: Tensor, group_size: int, stochastic_rounding: int | None = 0
) -> Quantised:
    """Rotates each group of a row, and then is `quantize_int8_rowwise`."""
    return _plan_int8("weight", weight, group_size, stochastic_rounding)


@operation
def quantize_and_rotate_rowwise(
    x: Tensor, h: Tensor, group_size: int, stochastic_rounding: int | None = 0
) -> Quantised:
    """The same, given ConvRot's matrix as `h`. Each `h` is looked at once, and must not change."""
    run = _plan_int8("x", x, group_size, stochastic_rounding)
    need(isinstance(h, Tensor) and h.shape == (group_size,) * 2, "h must have a group's size")
    if h not in _is_hadamard:
        need(not (h.is_cuda and torch.cuda.is_current_stream_capturing()), "h is new to a graph")
        _is_hadamard[h] = torch.equal(h.float().cpu(), hadamard(group_size))
    need(_is_hadamard[h], "h must be ConvRot's Hadamard matrix")
    replay_only_if(_is_known_hadamard, h)
    return run


def _dtype_of(code: int) -> torch.dtype:
    need(code in range(len(FLOATS)), "output_dtype_code must be 0, 1 or 2")
    return FLOATS[code]


def _plan_floats(
    q: Tensor, scale: Tensor, group: int | None, dtype: torch.dtype
) -> Callable[[], Tensor]:
    need_tensor("q", q, [torch.int8])
    need_tensor("scale", scale, FLOATS, q)
    need_rows(q, q.shape[-1] if q.ndim else 0, group)
    is_single = scale.numel() == 1 and scale.ndim <= q.ndim
    need(is_single or scale.shape == (*q.shape[:-1], 1), "scale must be one, or one for each row")
    return lambda: _dequantise_rows(q, scale, dtype, group)


@operation
def dequantize_int8_simple(q: Tensor, scale: Tensor) -> Callable[[], Tensor]:
    """`q * scale`, in float32."""
    return _plan_floats(q, scale, None, torch.float32)


@operation
def dequantize_int8_simple_dtype(
    q: Tensor, scale: Tensor, output_dtype_code: int
) -> Callable[[], Tensor]:
    """The same, as float32 (0), float16 (1) or bfloat16 (2)."""
    return _plan_floats(q, scale, None, _dtype_of(output_dtype_code))


@operation
def dequantize_int8_convrot_weight(
    q: Tensor, scale: Tensor, group_size: int
) -> Callable[[], Tensor]:
    """Undoes `quantize_int8_convrot_weight`, in float32."""
    return _plan_floats(q, scale, group_size, torch.float32)


@operation
def dequantize_int8_convrot_weight_dtype(
    q: Tensor, scale: Tensor, group_size: int, output_dtype_code: int
) -> Callable[[], Tensor]:
    """The same, as float32 (0), float16 (1) or bfloat16 (2)."""
    return _plan_floats(q, scale, group_size, _dtype_of(output_dtype_code))


def need_int4_rows(x: Tensor, width: int, group: int, quant_group_size: int) -> None:
    need_rows(x, width, group)
    need(quant_group_size == INT4_GROUP, "quant_group_size must be 64")
    need(width % INT4_GROUP == 0, "the length of a row must be a multiple of 64")


@operation
def quantize_convrot_w4a4_weight(
    weight: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = INT4_GROUP,
    stochastic_rounding: int | None = 0,
) -> Quantised:
    """Rotates. Returns codes from -7 to 7, two to a byte, and a float32 scale for each row."""
    need_tensor("weight", weight, FLOATS)
    need(weight.ndim == 2, "weight must be a matrix")
    need_int4_rows(weight, weight.shape[1], convrot_groupsize, quant_group_size)
    return lambda: quantise_rows(
        weight, bits=4, packed=True, group=convrot_groupsize, seed=stochastic_rounding
    )


@operation
def dequantize_convrot_w4a4_weight(
    qdata: Tensor,
    scales: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = INT4_GROUP,
    output_dtype: torch.dtype = torch.float32,
) -> Callable[[], Tensor]:
    """Undoes `quantize_convrot_w4a4_weight`."""
    need_tensor("qdata", qdata, [torch.int8])
    need_tensor("scales", scales, FLOATS, qdata)
    need_dtype("output_dtype", output_dtype, FLOATS)
    need(qdata.ndim == 2, "qdata must be a matrix")
    need(scales.numel() in (1, len(qdata)), "scales must be one, or one for each row")
    need_int4_rows(qdata, 2 * qdata.shape[1], convrot_groupsize, quant_group_size)
    return lambda: _dequantise_rows(qdata, scales, output_dtype, convrot_groupsize, packed=True)
