"""Conversions for kernels, which compute in float32 and round where the reference does.

In Triton's interpreter bfloat16 is converted by its bits, since its own conversions are wrong.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from . import triton_support

jit: Callable[[Callable[..., Any]], Any] = triton.jit
INTERPRETED = tl.constexpr(triton_support.INTERPRETED)
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = x.to(tl.float32)
    return wide


@jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = bits_of(x)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        narrowed = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(DTYPE)
    return narrowed


@jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return widen(narrow(x, DTYPE))


@jit
def read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointer, mask, 0))


@jit
def write(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, narrow(x, pointer.dtype.element_ty), mask)
