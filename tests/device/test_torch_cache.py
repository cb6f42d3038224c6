"""torch's cache is joined into one block where that leaves weights more room."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.device import torch_cache
from support.models import MIB, input_for, stack


class Allocator:
    """Its passes need `peak` in one block, and `unjoined` if the cache grows by itself."""

    def __init__(self, peak, unjoined):
        self.peak, self.unjoined, self.block, self.cached, self.trims = peak, unjoined, 0, 0, 0

    def run(self):
        lacking = self.unjoined if 2 * self.block < self.peak else 2 * (self.peak - self.block)
        self.cached = self.block + max(0, lacking)

    def empty_cache(self):
        self.block, self.cached, self.trims = 0, 0, self.trims + 1

    def reserved_bytes(self, ordinal):
        return self.cached

    idle_cache_bytes = reserved_bytes


@pytest.fixture
def passes(monkeypatch):
    def cache_a_block(device, size):
        device.runtime.block = device.runtime.cached = size

    monkeypatch.setattr(torch_cache, "cache_a_block", cache_a_block)

    def follow(allocator, held=10_000, spill=True):
        device = SimpleNamespace(runtime=allocator, ordinal=0, spare_bytes=lambda: 0)
        device.limits = SimpleNamespace(spill=spill, vram_limit=1 << 60)
        device.info = lambda: SimpleNamespace(held_bytes=held)
        device.workspaces = SimpleNamespace(drop=lambda: None)
        trimmer = torch_cache.CacheTrimmer(device, joins_blocks=True)

        def run(count, input_size=100):
            for _ in range(count):
                trimmer.before_short_pass(10, input_size)
                allocator.run()
                trimmer.after_pass()
            return allocator.cached

        return run

    return follow


@pytest.mark.parametrize(("peak", "most"), [(400, 500), (600, 700), (990, 1000), (5000, 1000)])
def test_it_settles_on_the_best_size_that_it_has_tried(passes, peak, most):
    run = passes(allocator := Allocator(peak, 1000))
    assert run(5) == 1000  # a short job is left alone
    assert run(10) <= most
    trims = allocator.trims
    assert (run(40) <= most, allocator.trims) == (True, trims)


def test_block_comes_back_after_others_empty_the_cache_and_goes_when_inputs_shrink(passes):
    run = passes(allocator := Allocator(400, 1000))
    assert run(15) == 500
    allocator.empty_cache()
    assert run(1) == 500
    allocator.peak, allocator.unjoined = 20, 50
    assert run(3, input_size=10) == 50


@pytest.mark.parametrize("options", [{"held": 1500}, {"spill": False}])
def test_no_block_is_tried_where_it_could_take_a_tensors_room(passes, options):
    assert passes(Allocator(400, 1000), **options)(30) == 1000


class Sizes(nn.Module):
    """One tensor at a time, each larger than the last, so torch can reuse no block."""

    def forward(self, x):
        for size in range(64, 161, 32):
            torch.empty(size * MIB, dtype=torch.uint8, device=x.device)
        return x


@pytest.mark.gpu
@torch.no_grad()
def test_weights_gain_the_gaps_of_the_real_cache(card):
    model = stack(96, 16 * MIB).append(Sizes())
    card.leave_free(1792 * MIB)
    x, resident = input_for(aimdo.offload(model), card), []
    for _ in range(20):
        model(x)
        resident.append(aimdo.stats(model).resident_bytes)
    is_native = torch.cuda.get_allocator_backend() == "native"
    has_gaps = is_native and not any(each["is_expandable"] for each in torch.cuda.memory_snapshot())
    assert resident[-1] - resident[4] >= (160 * MIB if has_gaps else -32 * MIB)
