"""Linear layers of int8, fp8 or 4-bit weights. One kernel multiplies `[M, K]` by `[N, K]`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from aimdo_core.torch_compat.triton_floats import (
    INTERPRETED,
    jit,
    narrow,
    read,
    rounded,
    widen,
    write,
)

from .._runtime import targets
from .._runtime.calls import (
    FLOATS,
    FP8,
    broadcasts_to,
    ceil_div,
    launch,
    need,
    need_dtype,
    need_programs,
    need_tensor,
    operation,
)
from .._runtime.launch_cache import tracked
from .._runtime.targets import Family
from .numerics import decode_fp8, mantissa_of, unpack_nibbles
from .rowwise import INT4_GROUP, Activation, as_matrix, need_int4_rows, need_rows, quantise_rows

# Programs go down this many tiles before they go across, so that a weight's tile stays cached.
TILES_DOWN = tl.constexpr(8)
# With this many rows, a 4-bit weight is better unpacked once than for each tile of them.
MANY_ROWS, UNPACKED_BYTES = 512, 4096
NAMES = ("int8_linear", "scaled_mm_v2", "convrot_w4a4_linear", "gemv_awq_w4a16")
ACTIVATIONS = (None, "gelu_tanh", "rms_norm", "swiglu", "situ")
# Beyond this a sum of int8 products may not fit in int32.
MAX_DEPTH = (1 << 17) - 1


@jit
def _tile(pointers: tl.tensor, at: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if K % BLOCK == 0 else tl.load(pointers, (at < K)[None, :], 0.0)


@jit
def _awq_weight(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    IN_16_BITS: tl.constexpr,
) -> tl.tensor:
    """Each `RUN` of columns lies within one group."""
    T: tl.constexpr = scales.dtype.element_ty
    ROWS: tl.constexpr = codes.shape[0]
    WIDTH: tl.constexpr = codes.shape[1]
    first = (start + tl.arange(0, WIDTH // RUN) * RUN)[None, :]
    at = (first // GROUP).to(tl.int64) * N + columns[:, None]
    scale, zero = tl.load(scales + at, first < K, 0), tl.load(zeros + at, first < K, 0)
    scale, zero = scale[:, :, None], zero[:, :, None]
    codes = tl.reshape(codes, (ROWS, WIDTH // RUN, RUN))
    if not IN_16_BITS:
        values = narrow(rounded((codes.to(tl.float32) - 8) * widen(scale), T) + widen(zero), T)
    else:  # conversions are slow, so a code becomes the last bits of 128, or of 1024
        BITS: tl.constexpr = 0x4300 if tl.bfloat16 == T else 0x6400
        MIDDLE: tl.constexpr = 136.0 if tl.bfloat16 == T else 1032.0
        values = ((codes.to(tl.int16) | BITS).to(T, bitcast=True) - MIDDLE) * scale + zero
    return tl.reshape(values, (ROWS, WIDTH))


@jit
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gates: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    gates_stride: tl.tensor,
    K: tl.constexpr,
    FORM: tl.constexpr,
    A_MANTISSA: tl.constexpr,
    B_MANTISSA: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    IN_16_BITS: tl.constexpr,
    IS_AMD: tl.constexpr,
    PER_COLUMN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    T: tl.constexpr = out.dtype.element_ty
    IS_INTEGER: tl.constexpr = FORM == "int8" or FORM == "int4"
    PER_BYTE: tl.constexpr = 2 if FORM == "int4" or FORM == "awq" else 1
    band_size = TILES_DOWN * tl.cdiv(N, BLOCK_N)
    top, place = tl.program_id(0) // band_size * TILES_DOWN, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, TILES_DOWN)
    rows = (top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past an edge it reads the first again, so that the loop needs no mask.
    safe_rows, safe_columns = tl.where(rows < M, rows, 0), tl.where(columns < N, columns, 0)
    a_lanes, b_lanes = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // PER_BYTE)
    a += safe_rows.to(tl.int64)[:, None] * a_stride + a_lanes[None, :]
    b += safe_columns.to(tl.int64)[:, None] * b_stride + b_lanes[None, :]

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if IS_INTEGER else tl.float32)
    for start in range(0, K, BLOCK_K):
        if IS_AMD:
            # LLVM would step an offset that starts below 0, and add a constant that wraps it at 32
            # bits. The grid has one axis, so this shift is 0, but it hides the steps from LLVM.
            shift = tl.program_id(1)
            a_tile, b_tile = a + (start << shift), b + (start // PER_BYTE << shift)
        else:
            a_tile, b_tile = a, b
            a, b = a + BLOCK_K, b + BLOCK_K // PER_BYTE
        left = _tile(a_tile, start + a_lanes, K, BLOCK_K)
        right = _tile(b_tile, start // PER_BYTE + b_lanes, K // PER_BYTE, BLOCK_K // PER_BYTE)
        if IS_INTEGER:
            if FORM == "int4":
                right = unpack_nibbles(right, True)
            sums = tl.dot(left, tl.trans(right), sums, out_dtype=tl.int32)
        elif FORM == "fp8":
            # Left alone, Hopper would keep the whole sum in fewer bits than float32.
            sums = tl.dot(left, tl.trans(right), sums, max_num_imprecise_acc=BLOCK_K)
        elif FORM == "widened fp8":
            left, right = decode_fp8(left, A_MANTISSA), decode_fp8(right, B_MANTISSA)
            sums = tl.dot(left, tl.trans(right), sums)
        else:
            codes = unpack_nibbles(right, False)
            right = _awq_weight(
                codes, b_scales, zeros, safe_columns, start, N, K, GROUP, RUN, IN_16_BITS
            )
            if INTERPRETED:
                left, right = widen(left), widen(right)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")

    values, is_column = sums.to(tl.float32), columns < N
    if IS_INTEGER:
        row_scales = tl.load(a_scales + safe_rows)[:, None]
        values *= row_scales * read(b_scales + columns * PER_COLUMN, is_column)[None, :]
    elif FORM != "awq":
        values *= tl.load(a_scales) * tl.load(b_scales)
    if bias is not None:
        if IS_INTEGER or FORM == "awq":
            values = rounded(values, T)
        values += rounded(read(bias + columns, is_column), T)[None, :]
    at = rows.to(tl.int64)[:, None] * N + columns[None, :]
    mask = (rows < M)[:, None] & is_column[None, :]
    if residual is not None:
        if gates_stride is None:  # all rows have the same
            gate = read(gates + columns, is_column)[None, :]
        else:
            gate = read(gates + rows.to(tl.int64)[:, None] * gates_stride + columns[None, :], mask)
        values = rounded(values, T) * rounded(gate, T)
        values += rounded(read(residual + at, mask), T)
    write(out + at, values, mask)


@jit
def unpack(packed: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    pair, at = first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    tl.store(out + at, unpack_nibbles(tl.load(packed + pair, pair < count), True), at < 2 * count)


def _unpacked(packed: Tensor) -> Tensor:
    out = tracked(packed.new_empty(len(packed), 2 * packed.shape[1]))
    count = packed.numel()
    launch(unpack, ceil_div(count, UNPACKED_BYTES), packed.contiguous(), out, count, UNPACKED_BYTES)
    return out


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


FEW_ROWS = 32
# The usual one, one that leaves registers for heavy work, and one for few rows. The tests check
# that each fits its family's registers and shared memory. Only Hopper's have been timed.
_TILES = {
    Family.HOPPER: (Tile(128, 128, 128, 4, 3), Tile(256, 64, 64, 4, 3), Tile(16, 64, 256, 4, 4)),
    Family.AMPERE: (Tile(128, 128, 64, 8, 4), Tile(128, 64, 64, 8, 3), Tile(16, 32, 128, 4, 3)),
    Family.RDNA3: (Tile(128, 128, 64, 8, 2), Tile(128, 64, 32, 8, 2), Tile(16, 64, 64, 4, 2)),
    Family.RDNA2: (Tile(64, 64, 32, 8, 2), Tile(64, 64, 16, 8, 2), Tile(16, 32, 32, 4, 2)),
}


def tile_for(family: Family, rows: int, dtype: torch.dtype, is_heavy: bool) -> Tile:
    """`dtype` is that of the activations."""
    usual, heavy, flat = _TILES[family]
    if dtype == torch.float32:  # which no matrix unit multiplies exactly
        return Tile(16, 32, 32, 4, 2)
    if rows <= FEW_ROWS:
        return flat
    return heavy if is_heavy else usual


def multiply(
    form: str,
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    scales: tuple[Tensor | None, Tensor],
    *,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gates: Tensor | None = None,
    mantissas: tuple[int, int] = (0, 0),
    group: int = 0,
) -> Tensor:
    """`a`, `b` and `gates` are matrices with each row in one piece. `residual` is contiguous."""
    (m, k), n = a.shape, len(b)
    if form == "int4" and m >= MANY_ROWS:
        form, b = "int8", _unpacked(b)
    gates_stride = 0 if gates is None else gates.stride(0)
    target = targets.target_of(a.device)
    family = target.family
    # A residual takes as many registers as the sums do, and only Hopper has them to spare.
    is_crowded = residual is not None and family is not Family.HOPPER
    tile = tile_for(family, m, a.dtype, is_crowded or form in ("widened fp8", "awq"))
    # For RDNA 2, Triton aborts on a product of bfloat16 numbers.
    in_16_bits = a.itemsize == 2 and family in (Family.AMPERE, Family.HOPPER) and not INTERPRETED
    out = tracked(torch.empty(m, n, dtype=dtype, device=a.device))
    vectors = (None if each is None else each.contiguous() for each in (*scales, zeros, bias))
    launch(
        *(gemm, ceil_div(m, tile.rows) * ceil_div(n, tile.columns)),
        *(a, b, out, *vectors, residual, gates),
        *(m, n, a.stride(0), b.stride(0), gates_stride or None),
        *(k, form, *mantissas, group, math.gcd(group, tile.depth), in_16_bits, target.is_amd),
        *(int(scales[1].numel() > 1), *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def _need_product(x: Tensor, depth: int, weight_shape: Sequence[int], bias: Tensor | None) -> None:
    need(targets.target_of(x.device).has_products, "this GPU's architecture has no products")
    need(len(weight_shape) == 2 and weight_shape[1] == depth, "the inner sizes must agree")
    need(depth <= MAX_DEPTH, "the inner size is too large")
    rows, columns = x.numel() // x.shape[-1], weight_shape[0]
    need_programs(ceil_div(rows, 16) * ceil_div(columns, 32))
    if bias is not None:
        need_tensor("bias", bias, FLOATS, x)
        need(bias.shape[-1:] == (bias.numel(),) == (columns,), "bias must have one for each output")


def _need_input(x: Tensor) -> None:
    need_tensor("x", x, FLOATS)
    need(x.ndim >= 1, "x must have at least one axis")


def _need_scales(name: str, scales: Tensor, x: Tensor, outputs: int) -> None:
    need_tensor(name, scales, FLOATS, x)
    need(scales.numel() in (1, outputs), f"{name} must be one, or one for each output")


def _unpacked_shape(qweight: Tensor) -> tuple[int, ...]:
    need(qweight.ndim == 2, "qweight must be a matrix")
    return len(qweight), 2 * qweight.shape[1]


@operation
def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Callable[[], Tensor]:
    """Activates, rotates and quantises each row of `x`, and multiplies by the `[N, K]` weight.

    `input_act` is "gelu_tanh", "rms_norm", "swiglu" or "situ". Given a `residual`, it returns
    `residual + residual_scale * result`.
    """
    _need_input(x)
    need_tensor("weight", weight, [torch.int8], x)
    need_dtype("out_dtype", out_dtype, FLOATS)
    name = None if input_act == "none" else input_act
    need(name in ACTIVATIONS, "input_act is not one that is known")
    activation = Activation(name, input_act_weight if name == "rms_norm" else None, input_act_eps)
    depth, group = activation.width_of(x), convrot_groupsize if convrot else None
    need(x.shape[-1] in (depth, 2 * depth), "a gated activation needs an even width")
    if name == "rms_norm":
        need_tensor("input_act_weight", input_act_weight, FLOATS, x)
        need(getattr(input_act_weight, "shape", None) == (depth,), "input_act_weight must be a row")
        need(isinstance(input_act_eps, (int, float)), "input_act_eps must be a number")
    _need_product(x, depth, weight.shape, bias)
    need_rows(x, depth, group)
    _need_scales("weight_scale", weight_scale, x, len(weight))
    shape = (*x.shape[:-1], len(weight))
    addends = [] if residual is None else [residual, residual_scale]
    for label, tensor in zip(("residual", "residual_scale"), addends, strict=False):
        need_tensor(label, tensor, FLOATS, x)
        need(tensor is not None and broadcasts_to(tensor, shape), f"{label} must suit the result")

    def run() -> Tensor:
        codes, scales = quantise_rows(x, group=group, activation=activation)
        added, gates = None, None
        if residual is not None and residual_scale is not None:
            added = residual.expand(shape).contiguous()
            gates = as_matrix(residual_scale.expand(shape))
        return multiply(
            *("int8", codes, as_matrix(weight), out_dtype, (scales, weight_scale)),
            bias=bias,
            residual=added,
            gates=gates,
        ).view(shape)

    return run


@operation
def scaled_mm_v2(
    input: Tensor,
    weight: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Callable[[], Tensor]:
    """The product of fp8 matrices `[M, K]` and `[K, N]`, times two scales, with float32 sums."""
    for name, matrix, scale in (("input", input, scale_a), ("weight", weight, scale_b)):
        need_tensor(name, matrix, FP8, input)
        need(matrix.ndim == 2, f"{name} must be a matrix")
        need_tensor(f"the scale of {name}", scale, [torch.float32], input)
        need(scale.numel() == 1, f"the scale of {name} must be a single number")
    need_dtype("out_dtype", out_dtype, FLOATS)
    _need_product(input, input.shape[1], weight.shape[::-1], bias)

    def run() -> Tensor:
        a, b = as_matrix(input), as_matrix(weight.t())
        form, mantissas = "fp8", (mantissa_of(a.dtype), mantissa_of(b.dtype))
        if mantissas != (3, 3) or not targets.target_of(a.device).multiplies_fp8:
            form, a, b = "widened fp8", a.view(torch.uint8), b.view(torch.uint8)
        return multiply(form, a, b, out_dtype, (scale_a, scale_b), bias=bias, mantissas=mantissas)

    return run


@operation
def convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None = None,
    convrot_groupsize: int = 256,
    quant_group_size: int = INT4_GROUP,
    linear_dtype: str = "int4",
) -> Callable[[], Tensor]:
    """For a weight from `quantize_convrot_w4a4_weight`. `x` gets 4 bits too, or with "int8", 8."""
    _need_input(x)
    need_tensor("qweight", qweight, [torch.int8], x)
    need(linear_dtype in ("int4", "int8"), 'linear_dtype must be "int4" or "int8"')
    _need_product(x, x.shape[-1], _unpacked_shape(qweight), bias)
    need_int4_rows(x, x.shape[-1], convrot_groupsize, quant_group_size)
    _need_scales("wscales", wscales, x, len(qweight))

    def run() -> Tensor:
        codes, scales = quantise_rows(x, bits=int(linear_dtype[-1]), group=convrot_groupsize)
        out = multiply("int4", codes, as_matrix(qweight), x.dtype, (scales, wscales), bias=bias)
        return out.view(*x.shape[:-1], -1)

    return run


@operation
def gemv_awq_w4a16(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor,
    bias: Tensor | None = None,
    group_size: int = 64,
) -> Callable[[], Tensor]:
    """The weight is `(code - 8) * scale + zero`, with scales and zeros `[K / group_size, N]`."""
    _need_input(x)
    need_tensor("qweight", qweight, [torch.int8, torch.uint8], x)
    need_tensor("wscales", wscales, FLOATS, x)
    dtype, depth = wscales.dtype, x.shape[-1]
    need_tensor("wzeros", wzeros, [dtype], x)
    _need_product(x, depth, _unpacked_shape(qweight), bias)
    need(bias is None or bias.dtype == dtype, "bias must have the dtype of wscales")
    need(group_size > 0 and depth % group_size == 0, "group_size must divide the inner size")
    groups = (depth // group_size, len(qweight))
    need(wscales.shape == wzeros.shape == groups, "wscales and wzeros must be [K / group_size, N]")

    def run() -> Tensor:
        a, b = as_matrix(x.to(dtype)), as_matrix(qweight).view(torch.int8)
        out = multiply(
            "awq", a, b, dtype, (None, wscales), zeros=wzeros, bias=bias, group=group_size
        )
        return out.view(*x.shape[:-1], -1)

    return run
