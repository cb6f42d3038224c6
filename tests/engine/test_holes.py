"""The book of a VBAR's free offsets."""

import itertools
import random

import pytest

from aimdo_core.engine.holes import Holes, home_at

PAGE = 1 << 16


@pytest.mark.parametrize("apart", [False, True])
def test_homes_never_overlap_and_all_the_room_comes_back(apart):
    chance, homes = random.Random(0), []
    holes = Holes([], 64 * PAGE, PAGE, apart)
    for _ in range(2000):
        if homes and chance.random() < 0.45:
            holes.give_back(homes.pop(chance.randrange(len(homes))))
            continue
        size = chance.randint(1, 3 * PAGE)
        offset = holes.find(size, chance.choice([None, chance.randrange(64 * PAGE)]))
        if offset is not None:
            assert offset % 512 == 0
            assert not apart or offset % PAGE == 0 or offset % PAGE + size <= PAGE
            homes.append(home_at(offset, size))
            holes.take(homes[-1])
        ordered = sorted(homes, key=lambda home: home.start)
        assert all(low.stop <= high.start for low, high in itertools.pairwise(ordered))
        assert holes.end_of_homes == max((home.stop for home in homes), default=0) <= 64 * PAGE
    for home in homes:
        holes.give_back(home)
    assert holes.find(64 * PAGE) == 0


def test_wanted_offset_comes_first_and_then_the_tightest_hole():
    holes = Holes([range(2048, 4096), range(5120, 8192)], PAGE, PAGE, apart=False)
    assert [holes.find(size) for size in (1024, 1025, 2049)] == [4096, 0, 8192]
    assert [holes.find(1024, wanted) for wanted in (512, 1536, 2048)] == [512, 4096, 4096]
    assert holes.find(1024, last=True) == 8192
    assert holes.find(PAGE) is None
