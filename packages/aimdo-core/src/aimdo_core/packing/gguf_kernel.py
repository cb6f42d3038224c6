"""Dequantises GGUF's blocks in one launch, with the roundings of the libraries that take many."""

import triton.language as tl

from aimdo_core.torch_compat.triton_floats import jit, rounded, widen, write

KINDS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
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
def _two_bits(at: tl.tensor, run: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return _byte(at + run // 8 * 32 + run % 2 * RUN + lane) >> run // 2 % 4 * 2 & 3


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
    elif KIND == "Q4_1" or KIND == "Q5_0" or KIND == "Q5_1":
        codes = _byte(block + (BYTES - 16) + lane) >> 4 * run & 15
        if KIND != "Q4_1":
            codes |= (_byte(block + (BYTES - 20) + 2 * run + lane // 8) >> lane % 8 & 1) << 4
        values = _half(block, C) * _less(codes, 16 if KIND == "Q5_0" else 0, C)
        if KIND != "Q5_0":
            values = _as(values, C) + _half(block + 2, C)
    elif KIND == "Q2_K":
        scales = _byte(block + run)
        step = _as(_half(block + 80, C) * _less(scales & 15, 0, C), C)
        least = _as(_half(block + 82, C) * _less(scales >> 4, 0, C), C)
        values = _as(step * _less(_two_bits(block + 16, run, lane), 0, C), C) - least
    elif KIND == "Q3_K":
        low = _byte(block + 96 + run % 8) >> run // 8 * 4 & 15
        high = _byte(block + 104 + run % 4) >> run // 4 * 2 & 3
        step = _as(_half(block + 108, C) * _less(low | high << 4, 32, C), C)
        third = _byte(block + run % 2 * RUN + lane) >> run // 2 & 1
        values = step * _less(_two_bits(block + 32, run, lane) | third << 2, 4, C)
    elif KIND == "Q6_K":
        low = _byte(block + run // 8 * 64 + run % 4 * RUN + lane) >> run // 4 % 2 * 4 & 15
        high = _two_bits(block + 128, run, lane)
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
