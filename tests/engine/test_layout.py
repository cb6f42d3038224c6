import random
from itertools import pairwise

import pytest

from aimdo_core.device import sizing
from aimdo_core.engine.layout import lay_out, unevenness

MIB = 1 << 20


def irregular_model(seed, count=500):
    chance = random.Random(seed)
    sizes = [chance.choice([1, 3, 4, 6]) * MIB + chance.randrange(999) for _ in range(count)]
    return sizes, [size * chance.choice([200, 1000, 4000]) for size in sizes]


@pytest.mark.parametrize("seed", range(3))
def test_weights_are_aligned_and_do_not_overlap(seed):
    sizes, work = irregular_model(seed)
    layout = lay_out(sizes, work, 5 * MIB, 2 * MIB)
    spans = sorted(zip(layout.offsets, sizes, strict=True))
    assert all(offset % 512 == 0 for offset in layout.offsets)
    assert all(offset + size <= after for (offset, size), (after, _) in pairwise(spans))
    assert layout.size == sum(spans[-1])


@pytest.mark.parametrize("resident_share", [0.95, 0.8, 0.65, 0.5])
def test_every_watermark_streams_evenly_over_time(resident_share):
    sizes = [4 * MIB] * 200 + [2 * MIB] * 400
    work = [1000.0] * 600
    layout = lay_out(sizes, work, 16 * MIB, 2 * MIB)
    watermark = int(layout.size * resident_share)
    in_sequence = [sum(sizes[:index]) for index in range(600)]
    assert unevenness(sizes, work, layout.offsets, watermark) <= 4 * max(sizes)
    assert unevenness(sizes, work, in_sequence, watermark) > 10 * max(sizes)


def test_outsize_weights_go_first_and_unused_ones_last():
    offsets = lay_out([MIB, MIB, 9 * MIB, MIB], [0, 1, 1, 1], 4 * MIB, 2 * MIB).offsets
    assert (offsets[2], offsets[0]) == (0, 11 * MIB)


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [([300] + [135] * 80, 135), ([300] + [135] * 8, 300), ([999, 200] + [135] * 80, 135),
     ([300] * 5 + [135] * 800, 300), ([300, 135], 300), ([], 0)],
)  # fmt: skip
def test_ring_is_not_sized_by_a_few_weights_that_are_little_of_the_model(sizes, wanted):
    assert sizing.demand_of(sizes).ordinary_bytes == wanted


def test_slight_weights_go_before_the_ordinary_ones():
    sizes = [8 << 20, 96 << 10, 96 << 10] * 10
    offsets = lay_out(sizes, sizes, ring_bytes=18 << 20, page_bytes=2 << 20).offsets
    assert max(offsets[1::3] + offsets[2::3]) < min(offsets[::3])
