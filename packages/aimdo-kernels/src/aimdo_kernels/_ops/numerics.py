"""Arithmetic that several kernels share. fp8 is mostly converted by its bits: few GPUs have it."""

import torch
import triton.language as tl

from aimdo_core.torch_compat.triton_floats import INTERPRETED, bits_of, float_of, jit

_TO_E4M3, _TO_E5M2 = (
    tl.constexpr(f"cvt.rn.satfinite.{kind}x2.f32 $0, $2, $1;") for kind in ("e4m3", "e5m2")
)


@jit
def over_number(x: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    """As torch divides by a Python number, which on a GPU is by way of its reciprocal."""
    number = tl.full((), NUMBER, tl.float32)
    return tl.div_rn(x, number) if INTERPRETED else x * tl.div_rn(1.0, number)


@jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They order as the magnitudes do, with NaN on top, where a float's maximum would drop it."""
    return bits_of(x) & 0x7FFFFFFF


@jit
def encode_fp8(x: tl.tensor, MANTISSA: tl.constexpr, IN_PTX: tl.constexpr) -> tl.tensor:
    """Saturating, with ties to even. `MANTISSA` is 3 for e4m3fn and 2 for e5m2."""
    if IN_PTX:  # Triton's own conversion rounds twice on some GPUs
        PTX: tl.constexpr = _TO_E4M3 if MANTISSA == 3 else _TO_E5M2
        code = tl.inline_asm_elementwise(PTX, "=h,r,r", [x], tl.uint8, True, 2)
    else:
        code = _fp8_by_bits(x, MANTISSA)
    return code


@jit
def _fp8_by_bits(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    MOST: tl.constexpr = 0x43E00000 if MANTISSA == 3 else 0x47600000  # 448 and 57344
    DROPPED: tl.constexpr = 23 - MANTISSA
    # A float of this size has fp8's smallest step as its last bit.
    ALIGNER: tl.constexpr = (128 - BIAS + DROPPED) << 23
    size = tl.minimum(magnitude_bits(x), MOST)
    normal = size + (((BIAS - 127) << 23) + (1 << DROPPED - 1) - 1) + (size >> DROPPED & 1)
    subnormal = bits_of(float_of(size) + float_of(tl.full((), ALIGNER, tl.int32))) - ALIGNER
    code = tl.where(size < (128 - BIAS) << 23, subnormal, normal >> DROPPED)
    return (tl.where(x != x, 0x7F, code) | (bits_of(x) >> 24 & 0x80)).to(tl.uint8)


@jit
def decode_fp8(code: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """To float16, which holds every value of both kinds."""
    bits = code.to(tl.uint16)
    if MANTISSA == 2:
        value = (bits << 8).to(tl.float16, bitcast=True)
    else:
        size = bits & 0x7F
        bits = tl.where(size == 0x7F, 0x7E00, size << 7).to(tl.uint16) | (bits & 0x80) << 8
        value = bits.to(tl.float16, bitcast=True) * 256.0  # the difference between their biases
    return value


@jit
def unpack_nibbles(packed: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """Along the last axis of int8 values, the low one first."""
    if SIGNED:
        low, high = packed << 4 >> 4, packed >> 4
    else:
        low, high = packed & 15, packed >> 4 & 15
    return tl.interleave(low, high)


def mantissa_of(dtype: torch.dtype) -> int:
    return 3 if dtype == torch.float8_e4m3fn else 2
