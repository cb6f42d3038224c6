"""Linear layers whose weights are int8, fp8 or 4-bit."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._runtime import targets
from .._runtime.calls import (
    FLOATS,
    FP8,
    ceil_div,
    need,
    need_dtype,
    need_programs,
    need_tensor,
    operation,
)
from .gemm import multiply
from .integers import INT4_GROUP, need_int4_rows
from .numerics import mantissa_of
from .rowwise import Activation, as_matrix, need_rows, quantise_rows

NAMES = ("int8_linear", "scaled_mm_v2", "convrot_w4a4_linear", "gemv_awq_w4a16")
ACTIVATIONS = (None, "gelu_tanh", "rms_norm", "swiglu", "situ")
# Beyond this a sum of int8 products may not fit in int32.
MAX_DEPTH = (1 << 17) - 1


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


def broadcasts_to(tensor: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, whole) for size, whole in pairs)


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
