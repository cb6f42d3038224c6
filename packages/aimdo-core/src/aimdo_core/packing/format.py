"""The packed form, which lives in memory only; and plain torch to make it and to undo it.

A block is 512 values, as two runs of 128 words with two values in each. Word `q` of the first run
and word `q` of the second make a quad, whose four values each have one byte lane of a word:

    low       128 words a block: each value's sign and mantissa, as they are
    planes     48 words a block: three bits a value. 1 to 7 is that exponent of a window of seven,
               and 0 is an escape. Quad q has bit q // 16 of the lanes of word q % 16, in each plane
    starts      1 word  a block: how many escapes come before it
    escapes     1 byte for each: its exponent

So a GPU unpacks four values with each integer operation, and reads and writes in straight runs.
A stack of experts is in rows of one size, each of which has that form, and can be unpacked alone.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aimdo_core.base.sizes import round_up

# Other types would shrink too little: docs/packing.md has the figures.
DTYPES = {torch.bfloat16}
QUADS, PLANE_WORDS, PLANES, WINDOW = 128, 16, 3, 7
BLOCK_BYTES = 8 * QUADS
LOW_BYTES, PLANES_BYTES, START_BYTES = 4 * QUADS, 4 * PLANES * PLANE_WORDS, 4
FIXED_BYTES = LOW_BYTES + PLANES_BYTES + START_BYTES
# The kernel reads four escapes for each quad, whether it needs them or not.
SLACK_BYTES = 4
# So that every index fits in 31 bits.
MAX_RAW_BYTES = 1 << 31
SAMPLE_VALUES = 1 << 13
ROW_ALIGNMENT = 128  # the bus moves lines of this size

_LANES = 0x01010101
_SIGN_AND_MANTISSA = 0x807F807F - (1 << 32)
_EVEN_LANES = 0x00FF00FF


# Unpacks one weight from a device address to another, on a stream.
Launch = Callable[[int, int, int], object]
# The same, for those three arguments, to be called many times with its device as the current one.
Prepare = Callable[[int, int, int], Callable[[], object]]


class Shape(NamedTuple):
    blocks: int
    base: int  # the exponent that the code 0 would stand for
    size: int  # packed


def blocks_for(raw_bytes: int) -> int:
    return -(-raw_bytes // BLOCK_BYTES)


def _sections(packed: Tensor, blocks: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sizes = [blocks * size for size in (LOW_BYTES, PLANES_BYTES, START_BYTES)]
    words = packed[: sum(sizes)].view(torch.int32)
    low, planes, starts = words.split_with_sizes([size // 4 for size in sizes])
    planes = planes.view(blocks, PLANES, 1, PLANE_WORDS)
    return low.view(blocks, QUADS), planes, starts, packed[sum(sizes) :]


def _rotate_left(words: Tensor, bits: int) -> Tensor:
    return (words << bits) | ((words >> (32 - bits)) & ((1 << bits) - 1))


def _rows(like: Tensor) -> Tensor:
    return torch.arange(QUADS // PLANE_WORDS, dtype=torch.int32, device=like.device)[:, None]


def _choose_base(raw: Tensor) -> int:
    values = raw.view(torch.int16)
    sample = values[:: len(values) // SAMPLE_VALUES | 1]
    exponents = ((sample >> 7) & 0xFF).cpu()
    below = torch.bincount(exponents, minlength=256).cumsum(0)
    return int((below[WINDOW:] - below[:-WINDOW]).argmax())


def pack(raw: Tensor, most_bytes: int, piece_blocks: int) -> tuple[Tensor, Shape] | None:
    """`raw` is whole blocks of bytes. None if it would take more than `most_bytes`."""
    shape = Shape(len(raw) // BLOCK_BYTES, _choose_base(raw), most_bytes)
    room = most_bytes - shape.blocks * FIXED_BYTES - SLACK_BYTES
    if room < 0:
        return None
    packed = torch.empty(most_bytes, dtype=torch.uint8, device=raw.device)
    low, planes, starts, escapes = _sections(packed, shape.blocks)
    words, rows, count = raw.view(torch.int32).view(-1, 2, QUADS), _rows(raw), 0
    for begin in range(0, shape.blocks, piece_blocks):
        piece = slice(begin, begin + piece_blocks)
        first, second = words[piece].unbind(1)
        low[piece] = (first & _SIGN_AND_MANTISSA) | _rotate_left(second & _SIGN_AND_MANTISSA, 8)
        exponents = (((first >> 7) & _EVEN_LANES) | ((second << 1) & ~_EVEN_LANES)).view(
            torch.uint8
        )
        escaped = exponents - (shape.base + 1) >= WINDOW  # which wraps round
        codes = (exponents - shape.base).masked_fill_(escaped, 0).view(torch.int32)
        codes = codes.view(-1, 1, len(rows), PLANE_WORDS) >> rows[:PLANES, None]
        codes.bitwise_and_(_LANES).bitwise_left_shift_(rows)
        torch.sum(codes, 2, keepdim=True, dtype=torch.int32, out=planes[piece])

        found = exponents[escaped]
        if count + len(found) > room:
            return None
        counts = escaped.sum(1, dtype=torch.int32)
        starts[piece] = counts.cumsum(0) - counts + count
        escapes[count : count + len(found)] = found
        count += len(found)
    escapes[count : count + SLACK_BYTES] = 0
    size = most_bytes - room + count
    return packed[:size], shape._replace(size=size)


def in_rows(packed: Tensor, shape: Shape, rows: int) -> tuple[Tensor, Shape]:
    """The same blocks as so many rows, and the shape of one."""
    low, planes, starts, escapes = _sections(packed, shape.blocks)
    starts = starts.view(rows, -1)
    spans = list(pairwise([*starts[:, 0].tolist(), len(escapes) - SLACK_BYTES]))
    words = torch.cat([low.view(rows, -1), planes.view(rows, -1), starts - starts[:, :1]], 1)
    fixed = words.view(torch.uint8)
    room = max(end - begin for begin, end in spans) + SLACK_BYTES
    result = packed.new_zeros(rows, round_up(fixed.shape[1] + room, ROW_ALIGNMENT))
    result[:, : fixed.shape[1]] = fixed
    for row, (begin, end) in zip(result[:, fixed.shape[1] :], spans, strict=True):
        row[: end - begin] = escapes[begin:end]
    return result.flatten(), Shape(shape.blocks // rows, shape.base, result.shape[1])


def unpack(packed: Tensor, shape: Shape, raw: Tensor, piece_blocks: int = 1024) -> None:
    """Fills `raw`, which is whole blocks of bytes. The reference for the kernel."""
    low, planes, starts, escapes = _sections(packed, shape.blocks)
    words, rows = raw.view(torch.int32).view(-1, 2, QUADS), _rows(raw)
    for begin in range(0, shape.blocks, piece_blocks):
        piece = slice(begin, begin + piece_blocks)
        bits = (planes[piece] >> rows) & _LANES
        codes = (
            (bits[:, 0] | (bits[:, 1] << 1) | (bits[:, 2] << 2)).view(-1, QUADS).view(torch.uint8)
        )
        exponents = (codes + shape.base).masked_scatter_(codes == 0, escapes[int(starts[begin]) :])
        exponents = exponents.view(torch.int32)
        words[piece, 0] = (low[piece] & _SIGN_AND_MANTISSA) | ((exponents & _EVEN_LANES) << 7)
        words[piece, 1] = (_rotate_left(low[piece], 24) & _SIGN_AND_MANTISSA) | (
            (exponents >> 1) & (_EVEN_LANES << 7)
        )
