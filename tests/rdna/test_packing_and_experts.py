"""The kernels of aimdo-core."""

import random

import pytest
import torch

import aimdo
from aimdo_core.device.registry import open_device
from aimdo_core.experts import choosing, kernels, reference
from aimdo_core.experts.table import Entries, Request, Table
from aimdo_core.packing import format, kernel, unpacking

from .settings import SEEDS

pytestmark = pytest.mark.slow

PACKING_KERNELS = {kernel.unpack_blocks}
EXPERT_KERNELS = {kernels.plan, kernels.gather, kernels.guess, kernels.unpack}


@pytest.fixture
def device():
    return open_device(aimdo.backend(), None)


def test_every_bit_pattern_is_unpacked(gpu):
    raw = unpacking.hard_example()
    (packed, shape), unpacked = format.pack(raw, 2 * len(raw), 1024), torch.empty_like(raw)
    kernel.launcher(shape, packed.data_ptr(), unpacked.data_ptr())
    assert torch.equal(unpacked, raw)
    assert gpu.executed == PACKING_KERNELS


def test_experts_pass_their_own_check(gpu, device):
    choosing.check(kernels.Kernels(device))
    assert gpu.executed == EXPERT_KERNELS


def draw_request(chance, slices):
    """A few slices are popular, and the rest are spread over all the waves."""
    weights = [1 / (1 + index * 389 % slices) for index in range(slices)]
    values = torch.tensor(chance.choices(range(slices), weights, k=chance.choice([3, 12])))
    is_grouped = chance.random() < 0.4
    values = values.bincount(minlength=slices).cumsum(0) if is_grouped else values
    return Request(values.int(), is_grouped)


@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_plan_keeps_the_same_table_as_the_reference(gpu, device, seed):
    """Its barriers are written by hand, so the waves go in both orders."""
    chance, both = random.Random(seed), (kernels.Kernels(device), reference.Kernels(device))
    slices, weights, row_bytes = 1000, 3, 16
    offsets = range(0, weights * slices * row_bytes, row_bytes)
    tables = [Table(offsets, 1 << 40, row_bytes, torch.zeros(2, dtype=torch.int64)) for _ in both]
    for step in range(12):
        gpu.wave_order = (iter, reversed)[step % 2]
        request, first = draw_request(chance, slices), slices * chance.randrange(weights)
        host = chance.choice([0, 1 << 41, -1 << 41])
        for each, table in zip(both, tables, strict=True):
            table.use_slots_below(row_bytes * (12, 8, 40)[step // 4])
            each.plan(Entries(table, first, slices, row_bytes), request, host, 1 << 42, 0)
        for name in ("slot_of", "owners", "steps", "traffic", "heat"):
            torch.testing.assert_close(*(getattr(each, name) for each in tables), msg=name)
        tables[1].heat.copy_(tables[0].heat)  # or rounding would decide a tie one day
    read, missed = tables[0].traffic
    assert 0 < missed < read
    assert gpu.executed == {kernels.plan}
