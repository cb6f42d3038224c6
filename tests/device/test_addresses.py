"""A model for which there are no device addresses runs in plain allocations."""

import pytest

import aimdo
from support.models import MIB, Runner

OUT_OF_MEMORY = 2


# Not on Windows' HIP, whose pool of addresses would answer in place of the driver.
@pytest.mark.sim(machines=[("sim", "linux"), ("cuda", "linux"), ("rocm", "linux")])
def test_model_without_addresses_runs_beside_one_that_has_them(card, caplog):
    first = Runner(card)
    first.step(2)
    card.fail("reserve", times=10**6, code=OUT_OF_MEMORY)
    second = Runner(card)
    second.step()
    assert (second.step(), first.step()) == (0, 0)

    aimdo.restore(first.model)
    aimdo.configure(vram_limit=12 * MIB)
    assert 0 < second.step(4) < second.stats.weight_bytes
    assert second.stats.resident_bytes
    aimdo.configure(vram_limit=None)
    assert second.step(4) == 0
    assert ["too few GPU addresses" in message for message in caplog.messages] == [True]
