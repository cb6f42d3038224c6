"""Unpacks a whole weight in one launch, on any vendor's GPU. format.py describes what it reads."""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl

from aimdo_core.torch_compat.internals import kernel_on

from . import format as layout
from .format import Prepare

# On an H200, from 2 to 8 blocks and 1 or 2 for each warp are within 4%; 4 for each warp lose 15%.
# Cache hints, and masked or word-wide reads of the escapes, gain at most 3%.
BLOCKS_PER_PROGRAM, WARPS = 4, 4
# There is no floating point to fuse, but Triton 3.9 warns unless it is told.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False}

QUADS, PLANE_WORDS = tl.constexpr(layout.QUADS), tl.constexpr(layout.PLANE_WORDS)
LANES, SIGN_AND_MANTISSA = tl.constexpr(0x01010101), tl.constexpr(0x807F807F)
EXPONENTS = tl.constexpr(0x7F807F80)


# Addresses come as numbers, which spares the host two tensors for each launch.
@triton.jit(do_not_specialize=["source", "target", "blocks", "base"])  # type: ignore[untyped-decorator]
def unpack_blocks(
    source: tl.int64, target: tl.int64, blocks: tl.int32, base: tl.int32, ROWS: tl.constexpr
) -> None:
    low_at = tl.multiple_of(source.to(tl.pointer_type(tl.uint32)), 16)
    raw_at = tl.multiple_of(target.to(tl.pointer_type(tl.uint32)), 16)
    planes_at = low_at + blocks * QUADS
    starts_at = planes_at + blocks * (3 * PLANE_WORDS)
    escapes_at = (starts_at + blocks).to(tl.pointer_type(tl.uint8))
    # Flat, or Triton gives the gathers a layout of their own and goes through shared memory.
    place = tl.arange(0, ROWS * QUADS)
    quad = place % QUADS
    # The last program repeats the last block, so that nothing needs a mask.
    block = tl.minimum(tl.program_id(0) * ROWS + place // QUADS, blocks - 1)

    low = tl.load(low_at + block * QUADS + quad)
    start = tl.load(starts_at + block)
    word = tl.max_contiguous(tl.multiple_of(quad % PLANE_WORDS, PLANE_WORDS), PLANE_WORDS)
    plane_at = planes_at + block * (3 * PLANE_WORDS) + word
    row = (quad // PLANE_WORDS).to(tl.uint32)
    ones = (tl.load(plane_at) >> row) & LANES
    twos = (tl.load(plane_at + PLANE_WORDS) >> row) & LANES
    fours = (tl.load(plane_at + 2 * PLANE_WORDS) >> row) & LANES
    coded = ones | twos | fours
    exponents = ones + 2 * twos + 4 * fours + coded * base.to(tl.uint32)

    escaped = coded ^ LANES
    count = (escaped * LANES) >> 24
    running = tl.reshape(tl.cumsum(tl.reshape(count, (ROWS, QUADS)), 1), (ROWS * QUADS,))
    escape_at = escapes_at + (start + running - count)
    for index in tl.static_range(4):
        rest = escaped & (escaped - 1)
        # Multiplying by the lowest bit that is set puts the byte in that lane.
        exponents += (escaped - rest) * tl.load(escape_at + index).to(tl.uint32)
        escaped = rest

    first_at = raw_at + block * (2 * QUADS) + quad
    rotated = (low >> 8) | (low << 24)
    tl.store(first_at, (low & SIGN_AND_MANTISSA) | ((exponents << 7) & EXPONENTS))
    tl.store(first_at + QUADS, (rotated & SIGN_AND_MANTISSA) | ((exponents >> 1) & EXPONENTS))


def launcher(example: layout.Shape, source: int, target: int) -> Callable[[layout.Shape], Prepare]:
    """Compiles the kernel for the current device, by running it on an example."""
    compiled = unpack_blocks[_grid(example)](
        source, target, example.blocks, example.base, BLOCKS_PER_PROGRAM, **OPTIONS
    )

    def bind(shape: layout.Shape) -> Prepare:
        (width,), rest = _grid(shape), (shape.blocks, shape.base, BLOCKS_PER_PROGRAM)
        return lambda source, target, stream: partial(
            kernel_on(compiled, width, 1, stream), source, target, *rest
        )

    return bind


def _grid(shape: layout.Shape) -> tuple[int]:
    return (-(-shape.blocks // BLOCKS_PER_PROGRAM),)
