"""ConvRot's rotation, for kernels. It is a Kronecker power, so small products make it up."""

import triton.language as tl

from aimdo_core.torch_compat.triton_floats import INTERPRETED, jit, narrow, rounded, widen

GROUP_SIZES = (4, 16, 64, 256, 1024, 4096)
# A product takes 16 rows of 16.
LEAST_BLOCK = 256


@jit
def _factor(SIZE: tl.constexpr) -> tl.tensor:
    """16 x 16. It mixes the last two base-4 digits of an index, or if `SIZE` is 4, the last one."""
    apart = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    low = tl.where(apart % 4 == 3, -0.5, 0.5)
    return low * (tl.where(apart >= 12, -0.5, 0.5) if SIZE == 16 else (apart < 4).to(tl.float32))


@jit
def _times(x: tl.tensor, factor: tl.tensor, sums: tl.tensor, T: tl.constexpr) -> tl.tensor:
    x, factor = narrow(x, T), narrow(factor, T)
    if INTERPRETED:
        x, factor = widen(x), widen(factor)
    return tl.dot(x, factor, sums, input_precision="ieee")


@jit
def rotated(x: tl.tensor, GROUP: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """`x` is flat float32, with values that `T` holds. Each stage mixes the last digits of the
    index, and then makes them the first."""
    for stage in tl.static_range(3):
        if 1 << 4 * stage < GROUP:
            # Before Triton 3.6, `min` of two constants is no constant.
            x = _stage(x, GROUP, 16 if GROUP >> 4 * stage > 4 else 4, T, stage == 0)
    return x


@jit
def _stage(
    x: tl.tensor, GROUP: tl.constexpr, SIZE: tl.constexpr, T: tl.constexpr, FITS: tl.constexpr
) -> tl.tensor:
    rows, factor = tl.reshape(x, (x.shape[0] // 16, 16)), _factor(SIZE)
    sums = tl.zeros_like(rows)
    if FITS or tl.float32 == T:
        sums = _times(rows, factor, sums, T)
    else:  # two bfloat16 numbers carry 16 bits
        high = rounded(rows, tl.bfloat16)
        sums = _times(high, factor, _times(rows - high, factor, sums, tl.bfloat16), tl.bfloat16)
    groups = tl.reshape(sums, (x.shape[0] // GROUP, GROUP // SIZE, SIZE))
    return tl.reshape(tl.permute(groups, (0, 2, 1)), x.shape)
