"""Where each weight lives in a model's VBAR, which decides which ones stream.

Eviction takes the highest addresses first. If those were the last layers, the bus would idle for
the first part of a pass and the GPU for the rest. So the order is such that, for every watermark,
the bytes above it are spread evenly over the pass's compute time.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from aimdo_core.base.sizes import MIB, round_up

# As torch's allocator aligns: libraries choose their kernels by alignment.
ALIGNMENT = 512
# A slight weight, such as an adapter, takes longer to ask for than to send.
MOST_SLIGHT_BYTES = MIB
RING_PER_SLIGHT_WEIGHT = 32
# They are the last to stream, if together they are no more than this share of a model.
MODEL_PER_SLIGHT_WEIGHTS = 8
# Some weights can keep the bus busy alone if each such part of a pass has this much of its share.
PARTS_OF_A_PASS, LEAST_SHARE = 4, 1 / 4


@dataclass(frozen=True)
class Layout:
    offsets: list[int]
    size: int


def streaming_order(sizes: Sequence[int], work: Sequence[float]) -> list[int]:
    """Indices of weights, given in order of use, from the first to stream to the last.

    Halves the pass by time, recursively, and interleaves the halves' orders so that both always
    have the same bytes per unit of time.
    """
    return _spread(sizes, [0.0, *accumulate(work)], 0, len(sizes))


def _spread(sizes: Sequence[int], starts: Sequence[float], low: int, high: int) -> list[int]:
    if high - low <= 1:
        return list(range(low, high))
    middle = bisect(starts, (starts[low] + starts[high]) / 2, low + 1, high - 1)
    ranked = []
    for begin, end in ((low, middle), (middle, high)):
        duration, streamed = max(starts[end] - starts[begin], 1.0), 0
        for index in _spread(sizes, starts, begin, end):
            ranked.append(((streamed + sizes[index] / 2) / duration, index))
            streamed += sizes[index]
    return [index for _, index in sorted(ranked)]


def first_start(offset: int, size: int, page_bytes: int, apart: bool) -> int:
    """From there on. If weights must be `apart`, one that would run over the end of a page starts
    on the next."""
    offset = round_up(offset, ALIGNMENT)
    straddles = apart and offset % page_bytes + size > page_bytes
    return round_up(offset, page_bytes) if straddles else offset


def _slight_weights(sizes: Sequence[int], ring_bytes: int) -> set[int]:
    most = min(MOST_SLIGHT_BYTES, ring_bytes // RING_PER_SLIGHT_WEIGHT)
    slight = {index for index, size in enumerate(sizes) if size <= most}
    are_few = MODEL_PER_SLIGHT_WEIGHTS * sum(sizes[index] for index in slight) <= sum(sizes)
    return slight if are_few else set()


def favouring(
    favoured: Sequence[bool], tiers: Sequence[int], sizes: Sequence[int], work: Sequence[float]
) -> list[int]:
    """Tiers in which those weights stay longer, unless the bus would then idle for a while."""
    others, duration = [0] * PARTS_OF_A_PASS, sum(work)
    for end, cost, size, is_favoured in zip(accumulate(work), work, sizes, favoured, strict=True):
        if cost and not is_favoured:
            others[int(PARTS_OF_A_PASS * (end - cost / 2) / duration) % PARTS_OF_A_PASS] += size
    if min(others) * PARTS_OF_A_PASS < LEAST_SHARE * sum(others):
        return list(tiers)
    return [2 * tier + (not each) for tier, each in zip(tiers, favoured, strict=True)]


def lay_out(
    sizes: Sequence[int],
    work: Sequence[float],
    ring_bytes: int,
    page_bytes: int,
    tiers: Sequence[int] = (),
    apart: bool = False,
) -> Layout:
    """Lower `tiers` stay longer. Weights with no `work` are taken to be unused, and go last."""
    # What the ring cannot hold is slow to stream, so it is the last to go.
    outsize, unused = [], []
    ordinary: dict[int, list[int]] = defaultdict(list)
    slight = _slight_weights(sizes, ring_bytes)
    for index, size in enumerate(sizes):
        if not work[index]:
            unused.append(index)
        elif size > ring_bytes:
            outsize.append(index)
        else:
            ordinary[2 * (tiers[index] if tiers else 0) + (index not in slight)].append(index)
    spread = []
    for _, tier in sorted(ordinary.items()):
        order = streaming_order([sizes[i] for i in tier], [work[i] for i in tier])
        spread += [tier[i] for i in reversed(order)]
    return in_order((*outsize, *spread, *unused), sizes, ring_bytes, page_bytes, apart)


def in_order(
    indices: Sequence[int], sizes: Sequence[int], ring_bytes: int, page_bytes: int, apart: bool
) -> Layout:
    offsets, end = [0] * len(sizes), 0
    for index in indices:
        end = first_start(end, sizes[index], page_bytes, apart)
        offsets[index] = round_up(end, page_bytes if sizes[index] > ring_bytes else 1)
        end = offsets[index] + sizes[index]
    return Layout(offsets, end)


def pages_touched(sizes: Sequence[int], offsets: Sequence[int], page_bytes: int) -> int:
    spans = zip(offsets, sizes, strict=True)
    pages = (range(at // page_bytes, (at + size - 1) // page_bytes + 1) for at, size in spans)
    return len(set(chain.from_iterable(pages)))


def unevenness(
    sizes: Sequence[int], work: Sequence[float], offsets: Sequence[int], watermark: int
) -> float:
    """How many bytes of buffer it would take to stream at an even rate under this watermark."""
    streamed = [
        size if cost and offset + size > watermark else 0
        for size, cost, offset in zip(sizes, work, offsets, strict=True)
    ]
    rate = sum(streamed) / (sum(work) or 1)
    lead = [0.0, *accumulate(s - rate * cost for s, cost in zip(streamed, work, strict=True))]
    return max(lead) - min(lead)
