"""GGUF's blocks, in one launch, with the roundings of the libraries that take many."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from aimdo_core.torch_compat.plain_tensors import bare

from .._runtime.calls import (
    FLOATS,
    ceil_div,
    launch,
    need,
    need_dtype,
    need_programs,
    need_tensor,
    operation,
)
from .._runtime.launch_cache import tracked
from .numerics import DTYPES, jit, rounded, widen, write

# The values in a block, and its bytes.
BLOCKS = {
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}
# Sixteen values in a row share their scales, in every kind of block.
RUN_SIZE, RUNS_PER_PROGRAM, WARPS = 16, 128, 4
RUN, RUNS = tl.constexpr(RUN_SIZE), tl.constexpr(RUNS_PER_PROGRAM)


@jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@jit
def _as(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """With the precision of `C`. A GPU computes two float16 values at once, so they stay so."""
    return x.to(C) if tl.float16 == C else rounded(x.to(tl.float32), C)


@jit
def _less(code: tl.tensor, BIAS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """`code - BIAS`. From 1024 on float16 counts in ones, and a conversion takes longer."""
    return _as((code | 0x6400).to(tl.uint16).to(tl.float16, bitcast=True) - (1024.0 + BIAS), C)


@jit
def _signed(at: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return _less(_byte(at) ^ 128, 128, C)


@jit
def _half(at: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Byte by byte, since a file need not align it."""
    return _as((_byte(at) | _byte(at + 1) << 8).to(tl.uint16).to(tl.float16, bitcast=True), C)


@jit
def _six_bits(at: tl.tensor, part: tl.tensor, SECOND: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Twelve bytes hold eight scales and then eight minimums. The last four of each are split."""
    own = _byte(at + 4 * SECOND + part % 4)
    shared = _byte(at + 8 + part % 4) >> 4 * SECOND & 15
    return _less(tl.where(part < 4, own & 63, shared | own >> 6 << 4), 0, C)


@jit
def from_blocks(
    data: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    KIND: tl.constexpr,
    VALUES: tl.constexpr,
    BYTES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    IN_BLOCK: tl.constexpr = VALUES // RUN
    program, index = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS)[:, None]
    lane, mask = tl.arange(0, RUN)[None, :], index < tl.minimum(runs - program * RUNS, RUNS)
    data += program * (RUNS // IN_BLOCK * BYTES)
    block, run = data + tl.where(mask, index // IN_BLOCK, 0) * BYTES, index % IN_BLOCK
    if KIND == "Q8_0":
        values = _half(block, C) * _signed(block + 2 + run * RUN + lane, C)
    elif KIND == "Q4_0":
        values = _half(block, C) * _less(_byte(block + 2 + lane) >> 4 * run & 15, 8, C)
    elif KIND == "Q6_K":
        low = _byte(block + run // 8 * 64 + run % 4 * RUN + lane) >> run // 4 % 2 * 4 & 15
        high = _byte(block + 128 + run // 8 * 32 + run % 2 * RUN + lane) >> run // 2 % 4 * 2 & 3
        step = _as(_half(block + 208, C) * _signed(block + 192 + run, C), C)
        values = step * _less(low | high << 4, 32, C)
    else:
        part, column = run // 2, run % 2 * RUN + lane
        codes = _byte(block + (BYTES - 128) + part // 2 * 32 + column) >> part % 2 * 4 & 15
        if KIND == "Q5_K":
            codes |= (_byte(block + 16 + column) >> part & 1) << 4
        step = _as(_half(block, C) * _six_bits(block + 4, part, 0, C), C)
        least = _as(_half(block + 2, C) * _six_bits(block + 4, part, 1, C), C)
        values = _as(step * _less(codes, 0, C), C) - least
    write(out + program * (RUNS * RUN) + index * RUN + lane, widen(_as(values, C)), mask)


@operation
def dequantize_gguf(
    data: Tensor,
    kind: str,
    dtype: torch.dtype = torch.float16,
    compute_dtype: torch.dtype = torch.float16,
) -> Callable[[], Tensor]:
    """`data` is uint8, with whole blocks along its last axis. `kind` is a name such as "Q4_K".

    diffusers and ComfyUI-GGUF compute in float16, and the gguf package in float32.
    """
    need_tensor("data", data, [torch.uint8])
    need(kind in BLOCKS, "kind must be Q8_0, Q4_0, Q4_K, Q5_K or Q6_K")
    need_dtype("dtype", dtype, FLOATS)
    need_dtype("compute_dtype", compute_dtype, FLOATS)
    data, (values, size) = bare(data), BLOCKS[kind]
    need(data.ndim and data.shape[-1] % size == 0, "a row of data must be whole blocks")
    runs = data.numel() // size * values // RUN_SIZE
    need_programs(programs := ceil_div(runs, RUNS_PER_PROGRAM))

    def run() -> Tensor:
        shape = (*data.shape[:-1], data.shape[-1] // size * values)
        out = tracked(torch.empty(shape, dtype=dtype, device=data.device))
        constants = (kind, values, size, DTYPES[compute_dtype])
        launch(from_blocks, programs, data.contiguous(), out, runs, *constants, num_warps=WARPS)
        return out

    return run
