"""What the plan learns from a tensor that had to be waited for."""

from types import SimpleNamespace

import pytest

from aimdo_core.spilling.forecast import WORK_PER_BYTE, Forecast

pytestmark = pytest.mark.tooling
SIZE = 1 << 20


def step(forecast, name, *operands, hides=0):
    forecast.begin_step(name)
    for place, tracked in enumerate(operands):
        forecast.note_use(tracked, place)
    forecast.note_step(hides * SIZE * WORK_PER_BYTE, 0, SIZE, 0)


def block(forecast, *products):
    """Returns a tensor that its attention reads, and the products that it should move behind."""
    tracked, behind = SimpleNamespace(size=SIZE, last_use=0, site=0), []
    for name in ("norm", "norm", "attention"):
        step(forecast, name, *[tracked] * (name == "attention"))
    for at, hides in enumerate(products):
        step(forecast, f"product {at}", hides=hides)
        if forecast.should_leave(tracked, SIZE) or forecast.should_return(tracked, SIZE):
            behind.append(at)
    return tracked, behind


def test_late_departures_are_spread_over_the_long_operators():
    forecast = Forecast()
    tracked, behind = block(forecast, 3, 2, 0)
    assert behind == []
    forecast.begin_step("short of room")
    for _ in range(2):
        forecast.note_late_departure(tracked)
    assert block(forecast, 3, 2, 0)[1] == [0, 1]


@pytest.mark.parametrize("in_next_pass", [False, True])
def test_late_return_teaches_only_within_its_pass(in_next_pass):
    forecast = Forecast()
    tracked, _ = block(forecast, 1, 2)
    if in_next_pass:
        forecast.begin_pass()
    forecast.begin_step("cat")
    forecast.note_late_return(tracked, 0)
    assert block(forecast, 1, 2)[1] == ([] if in_next_pass else [1])
