"""What stays, what streams, and how that follows settings and pressure."""

import dataclasses
import gc

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, Runner, plain_and_offloaded


def test_model_that_fits_is_uploaded_once(card):
    run = Runner(card)
    assert run.step() == 16 * MIB
    run.step(3)
    figures = run.stats
    assert figures.weight_bytes == figures.resident_bytes == figures.uploaded_bytes == 16 * MIB
    assert (figures.pinned_host_bytes, figures.evicted_bytes) == (0, 0)
    assert aimdo.stats().vram_bytes == 16 * MIB
    assert aimdo.stats().pinned_host_bytes <= 16 * MIB // 20


def test_model_exactly_as_large_as_the_limit_stays_whole(card):
    aimdo.configure(vram_limit="16MiB")
    assert Runner(card).step(2) == 0


@pytest.mark.parametrize("limit", [2, 4, 7, 16, 32])
def test_each_step_uploads_only_what_does_not_stay(card, limit):
    aimdo.configure(vram_limit=limit * MIB)
    run = Runner(card, 48)
    run.step(4)
    evicted = run.stats.evicted_bytes
    streamed = run.step(2)
    assert streamed == 48 * MIB - run.stats.resident_bytes
    assert run.stats.resident_bytes >= (limit - 5) * MIB
    assert aimdo.stats().vram_bytes <= limit * MIB
    assert 0.98 * streamed <= run.stats.pinned_host_bytes <= streamed
    assert run.stats.evicted_bytes == evicted


def test_limit_bites_at_once_and_lifts_by_the_next_steps(card):
    run = Runner(card, 32)
    run.step()
    aimdo.configure(vram_limit="12MiB")
    assert aimdo.stats().vram_bytes <= 12 * MIB
    assert run.stats.evicted_bytes == 20 * MIB
    assert run.step(3) > 0
    aimdo.configure(vram_limit=None)
    run.step()
    assert (run.stats.resident_bytes, run.stats.pinned_host_bytes) == (32 * MIB, 0)
    assert aimdo.stats().vram_bytes == 32 * MIB
    assert run.step() == 0


def test_pages_shrink_with_the_limit(card):
    run = Runner(card, 80, 4 * MIB)
    run.step()
    aimdo.configure(vram_limit="22MiB")
    run.step(3)
    assert (aimdo.stats().vram_bytes, run.stats.resident_bytes) == (22 * MIB, 12 * MIB)


@pytest.mark.parametrize("pinned_limit", [0, 100_000, 5 * MIB])
def test_pinned_limit_bites_at_once_and_covers_staging(card, pinned_limit):
    aimdo.configure(vram_limit="8MiB")
    run = Runner(card, 32)
    run.step(3)
    assert aimdo.stats().pinned_host_bytes > 20 * MIB
    aimdo.configure(pinned_limit=pinned_limit)
    for _ in range(3):
        assert aimdo.stats().pinned_host_bytes <= pinned_limit
        run.step()


def test_headroom_stays_free(card):
    run = Runner(card, 16, 4 * card.unit)
    card.leave_free(60 * card.unit)
    aimdo.configure(headroom=20 * card.unit)
    run.step(4)
    assert 20 * card.unit <= card.free_bytes() <= 32 * card.unit


@pytest.mark.parametrize("free_units", [96, 56], ids=["fits", "streams"])
@pytest.mark.parametrize("steps_held", [0, 3])
@pytest.mark.allocates
def test_weights_give_way_to_a_tensor_and_return_within_three_steps(card, free_units, steps_held):
    run = Runner(card, 64, card.unit)
    aimdo.configure(headroom=4 * card.unit)
    card.leave_free(free_units * card.unit)
    usual = run.step(8)
    for _ in range(2):
        with card.tensor(40 * card.unit):
            assert aimdo.stats().vram_bytes <= (free_units - 42) * card.unit
            if steps_held:
                assert run.step(steps_held) > usual
        assert run.step(3) <= usual + 2 * card.unit
        run.step(6)


@torch.no_grad()
@pytest.mark.allocates
def test_weights_return_when_the_inputs_shrink(card):
    def activations(module, inputs):
        with card.tensor(len(inputs[0]) * card.unit):
            pass

    run = Runner(card, 64, card.unit)
    run.model[0].register_forward_pre_hook(activations)
    aimdo.configure(headroom=4 * card.unit)
    card.leave_free(96 * card.unit)
    for _ in range(4):
        run.model(run.x.repeat(12, 1))
    assert run.stats.resident_bytes < 48 * card.unit
    assert run.step(3) == 0


@pytest.mark.allocates
def test_torch_runs_out_only_once_nothing_is_left(card):
    run = Runner(card, 32, card.unit)
    card.leave_free(28 * card.unit)
    aimdo.configure(headroom=4 * card.unit)
    usual = run.step(4)
    with pytest.raises(torch.OutOfMemoryError), card.tensor(40 * card.unit):
        pass
    assert aimdo.stats().vram_bytes == 0
    assert run.step(4) <= usual + 2 * card.unit


def test_model_used_only_through_its_parts_recovers_too(card):
    aimdo.configure(vram_limit="8MiB")
    run = Runner(card)
    for step in range(6):
        if step == 2:
            aimdo.configure(vram_limit=None)
        x = run.x
        with torch.no_grad():
            for layer in run.model:
                x = layer(x)
        assert torch.equal(x, run.expected)
    assert run.stats.resident_bytes == 16 * MIB


def test_running_model_displaces_an_idle_one(card):
    aimdo.configure(vram_limit="24MiB")
    first, second = Runner(card), Runner(card)
    first.step()
    assert second.step(5) == 0
    assert first.stats.resident_bytes == 8 * MIB


def test_models_that_alternate_keep_their_split(card):
    aimdo.configure(vram_limit="24MiB")
    first, second = Runner(card), Runner(card)
    history = []
    for _ in range(8):
        first.step()
        second.step()
        history.append((first.stats.resident_bytes, aimdo.stats().evicted_bytes))
    assert len(set(history[2:])) == 1


@torch.no_grad()
def test_huge_embedding_does_not_size_the_ring(card):
    model = nn.Sequential(nn.Embedding(8192, 512), *(nn.Linear(512, 512) for _ in range(32)))
    plain, model = plain_and_offloaded(model, card, "32MiB")
    tokens = torch.arange(8, device=card.device)
    for _ in range(3):
        assert torch.equal(model(tokens), plain(tokens))
    assert aimdo.stats(model).resident_bytes == 28 * MIB


@torch.no_grad()
def test_weights_too_large_for_the_ring_still_stream(card):
    layers = [nn.Linear(512, 512) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(6144, 512), *layers, nn.Linear(512, 6144))
    plain, model = plain_and_offloaded(model, card, "12MiB")
    tokens = torch.arange(8, device=card.device)
    for _ in range(4):
        assert torch.equal(model(tokens), plain(tokens))
        assert aimdo.stats().vram_bytes <= 12 * MIB


class TwoHalves(nn.Module):
    """Equal bytes in each half, but nearly all of the work is in the second."""

    def __init__(self):
        super().__init__()
        self.light = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))
        self.heavy = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))

    def forward(self, x):
        return self.heavy(x + self.light(x[:1]))


@torch.no_grad()
def test_streaming_moves_to_where_the_work_is(card):
    plain, model = plain_and_offloaded(TwoHalves(), card, "32MiB")
    x = torch.randn(2048, 512, device=card.device)
    expected = plain(x)
    for _ in range(3):
        assert torch.equal(model(x), expected)
    watermark = model.light[0].weight._weight.model.placement.residency().watermark_bytes
    assert sum(layer.weight._weight.segment.offset >= watermark for layer in model.light) <= 3


def test_collected_model_frees_everything(card):
    aimdo.configure(vram_limit="8MiB")
    Runner(card).step(3)
    gc.collect()
    figures = aimdo.stats()
    assert (figures.weight_bytes, figures.vram_bytes, figures.pinned_host_bytes) == (0, 0, 0)


def test_stats_are_frozen_and_zero_for_a_plain_model(card):
    figures = aimdo.stats(nn.Linear(512, 512))
    assert not any(dataclasses.astuple(figures))
    with pytest.raises(dataclasses.FrozenInstanceError):
        figures.weight_bytes = 1


@torch.no_grad()
def test_edited_model_that_is_read_only_by_operators_becomes_resident_again(card):
    weights = aimdo.offload(torch.nn.ParameterList(torch.randn(512, 512) for _ in range(4)))
    weights[0].mul_(2)
    for _ in range(3):
        before = aimdo.stats(weights).uploaded_bytes
        for weight in weights:
            weight.sum()
    assert aimdo.stats(weights).uploaded_bytes == before
