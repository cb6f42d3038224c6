import numpy as np
import pytest

import aimdo
from aimdo_core.base.sizes import parse_size
from aimdo_core.device.settings import resolve
from support.models import MIB, Runner

GIB = 1 << 30


@pytest.mark.parametrize(
    ("value", "size"),
    [(0, 0), (4096, 4096), (np.int64(7), 7), (2e9, 2 * 10**9), ("4096", 4096), ("12GiB", 12 * GIB),
     (" 1.5 gib ", 3 * GIB // 2), ("500MB", 500 * 10**6), ("8G", 8 * GIB), ("64 B", 64)],
)  # fmt: skip
def test_sizes_are_read(value, size):
    assert parse_size(value, "x") == size


@pytest.mark.parametrize(
    "value",
    [-1, "-1GiB", "", "GiB", "12 gigs", "1,5GiB", "1e400", "-5%", "0%", "101%", "%", "5%%",
     0.8, True, [1], b"1", float("nan"), float("inf"), 1 << 64],
)  # fmt: skip
@pytest.mark.parametrize("name", ["vram_limit", "headroom", "pinned_limit"])
def test_bad_size_names_the_setting(name, value):
    with pytest.raises(aimdo.AimdoError, match=f'{name}=.*"12GiB"'):
        aimdo.configure(**{name: value})


@pytest.mark.parametrize("name", ["headroom", "pinned_limit"])
def test_only_the_limit_takes_a_percentage(name):
    with pytest.raises(aimdo.UsageError, match=f"{name}='80%' is not a size"):
        aimdo.configure(**{name: "80%"})


def test_percentage_is_of_the_device(card, monkeypatch):
    aimdo.configure(vram_limit=" 12.5 %")
    assert card.context.limits.vram_limit == card.context.total_bytes // 8
    monkeypatch.setenv("AIMDO_VRAM_LIMIT", "25%")
    assert resolve({}, 8 * GIB, GIB).vram_limit == 2 * GIB


def test_one_bad_value_changes_nothing(card):
    run = Runner(card)
    run.step()
    with pytest.raises(aimdo.AimdoError):
        aimdo.configure(vram_limit="4MiB", headroom="much")
    assert run.step() == 0


def test_settings_left_out_are_kept(card):
    aimdo.configure(vram_limit="8MiB")
    aimdo.configure(headroom=MIB)
    assert (card.context.limits.vram_limit, card.context.limits.headroom) == (8 * MIB, MIB)


def test_environment_gives_the_default(monkeypatch):
    monkeypatch.setenv("AIMDO_VRAM_LIMIT", "2GiB")
    monkeypatch.setenv("AIMDO_HEADROOM", "1MiB")
    monkeypatch.setenv("AIMDO_PINNED_LIMIT", "3MiB")
    budget = resolve({"headroom": 5}, 8 * GIB, 32 * GIB)
    assert (budget.vram_limit, budget.headroom, budget.pinned_limit) == (2 * GIB, 5, 3 * MIB)
    monkeypatch.setenv("AIMDO_VRAM_LIMIT", "most")
    with pytest.raises(aimdo.AimdoError, match="AIMDO_VRAM_LIMIT='most'"):
        resolve({}, 8 * GIB, 32 * GIB)


def test_default_headroom_scales_down():
    assert resolve({}, 64 * MIB, GIB).headroom == 2 * MIB
    assert resolve({"vram_limit": 32 * MIB}, 8 * GIB, GIB).headroom == MIB


def test_default_headroom_doubles_where_the_system_pages_vram():
    assert resolve({}, 16 * GIB, GIB).headroom == 256 * MIB
    assert resolve({}, 16 * GIB, GIB, is_paged=True).headroom == 512 * MIB
    assert resolve({"headroom": 5}, 16 * GIB, GIB, is_paged=True).headroom == 5
