"""Quantisers and dequantisers with a scale for each row, rotated or not."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.calls import FLOATS, dtype_of, need, need_dtype, need_tensor, operation
from .._runtime.launch_cache import provided
from .rowwise import dequantise_rows, need_rows, quantise_rows

Quantised = Callable[[], tuple[Tensor, Tensor]]
# ConvRot's 4-bit format names a group, though it has one scale for a row.
INT4_GROUP = 64

_is_hadamard: WeakIdKeyDictionary = WeakIdKeyDictionary()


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
    """Returns the codes, and float32 scales `[..., 1]`. A seed above 0 rounds by chance."""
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
    provided(_is_known_hadamard, h)
    return run


def _plan_floats(
    q: Tensor, scale: Tensor, group: int | None, dtype: torch.dtype
) -> Callable[[], Tensor]:
    need_tensor("q", q, [torch.int8])
    need_tensor("scale", scale, FLOATS, q)
    need_rows(q, q.shape[-1] if q.ndim else 0, group)
    is_single = scale.numel() == 1 and scale.ndim <= q.ndim
    need(is_single or scale.shape == (*q.shape[:-1], 1), "scale must be one, or one for each row")
    return lambda: dequantise_rows(q, scale, dtype, group)


@operation
def dequantize_int8_simple(q: Tensor, scale: Tensor) -> Callable[[], Tensor]:
    """`q * scale`, in float32."""
    return _plan_floats(q, scale, None, torch.float32)


@operation
def dequantize_int8_simple_dtype(
    q: Tensor, scale: Tensor, output_dtype_code: int
) -> Callable[[], Tensor]:
    """The same, as float32 (0), float16 (1) or bfloat16 (2)."""
    return _plan_floats(q, scale, None, dtype_of(output_dtype_code))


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
    return _plan_floats(q, scale, group_size, dtype_of(output_dtype_code))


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
    return lambda: dequantise_rows(qdata, scales, output_dtype, convrot_groupsize, packed=True)
