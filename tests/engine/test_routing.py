"""Models whose data decide what is read: routed experts, and embedding tables."""

import random

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, input_for, plain_and_offloaded, save, stack

LAYERS, EXPERTS = 3, 8
EXPERT_BYTES = MIB // 2


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.ModuleList(stack(4, MIB // 4) for _ in range(LAYERS))
        self.experts = nn.ModuleList(stack(2, MIB // 4) for _ in range(LAYERS * EXPERTS))

    def forward(self, x, route):
        for layer, expert in enumerate(route):
            x = self.experts[layer * EXPERTS + expert](self.dense[layer](x))
        return x


@torch.no_grad()
def run(pair, card, routes):
    """Returns the bytes that were uploaded."""
    plain, model = pair
    x = input_for(model.dense[0], card)
    before = aimdo.stats(model).uploaded_bytes
    for route in routes:
        assert torch.equal(model(x, route), plain(x, route))
    return aimdo.stats(model).uploaded_bytes - before


def skewed(favourite, count):
    chance = random.Random(favourite)
    odds = [30 if expert == favourite else 1 for expert in range(EXPERTS)]
    return [chance.choices(range(EXPERTS), odds, k=LAYERS) for _ in range(count)]


def test_experts_that_are_never_routed_to_are_not_uploaded(card):
    pair = plain_and_offloaded(Mixture(), card, None)
    used = LAYERS * (MIB + 2 * EXPERT_BYTES)
    uploaded = run(pair, card, [[3 + step % 2] * LAYERS for step in range(12)])
    assert used <= uploaded <= used + card.context.plan.ring_bytes


def test_often_used_experts_stay_and_only_the_routed_others_are_uploaded(card):
    pair = plain_and_offloaded(Mixture(), card, "8MiB")
    run(pair, card, [[expert] * LAYERS for expert in range(EXPERTS)])
    for favourite in (6, 2):
        run(pair, card, skewed(favourite, 48))
        routes = skewed(favourite, 20)
        others = sum(expert != favourite for route in routes for expert in route)
        assert 0 < run(pair, card, routes) <= others * EXPERT_BYTES
        assert run(pair, card, [[favourite] * LAYERS] * 3) == 0


def test_even_routing_does_not_keep_moving_weights(card):
    pair = plain_and_offloaded(Mixture(), card, "8MiB")
    chance = random.Random(0)
    routes = [chance.choices(range(EXPERTS), k=LAYERS) for _ in range(80)]
    run(pair, card, routes[:30])
    assert run(pair, card, routes[30:]) <= 50 * LAYERS * EXPERT_BYTES


def with_table(rows=8192, layers=8):
    return nn.Sequential(nn.Embedding(rows, 512), *stack(layers))


@pytest.mark.parametrize("source", ["memory", "file"])
@torch.no_grad()
def test_table_larger_than_the_limit_sends_only_its_rows(card, source, tmp_path):
    plain, model = plain_and_offloaded(with_table(layers=2), card, "4MiB")
    if source == "file":
        path = save(aimdo.restore(model).state_dict(), tmp_path / "model.safetensors")
        model = aimdo.offload(model.to("meta"), checkpoint=path)
    for tokens in ([[8191, 0], [5, 5]], [], 7):
        tokens = torch.tensor(tokens, dtype=torch.int32, device=card.device)
        assert torch.equal(model(tokens), plain(tokens))
    assert aimdo.stats(model).uploaded_bytes == 2 * MIB + 4 * 512 * 4
    for wrong in (8192, -1):
        with pytest.raises(IndexError, match=r"0\.weight"):
            model(torch.tensor([1, wrong], device=card.device))


@torch.no_grad()
def test_table_stays_only_while_everything_else_does(card):
    plain, model = plain_and_offloaded(with_table(), card, None)
    tokens = torch.arange(8, device=card.device)
    for limit, resident in ((None, 24 * MIB), ("16MiB", 8 * MIB), (None, 24 * MIB)):
        aimdo.configure(vram_limit=limit)
        for _ in range(4):
            assert torch.equal(model(tokens), plain(tokens))
        assert aimdo.stats(model).resident_bytes == resident


def test_table_that_is_also_read_whole_and_trained(card):
    pair = plain_and_offloaded(with_table(1024), card, "6MiB")
    tokens = torch.arange(8, device=card.device)
    for each in pair:
        for _ in range(3):
            (each(tokens) @ each[0].weight.T).sum().backward()
    assert torch.equal(pair[0][0].weight.grad, pair[1][0].weight.grad)
