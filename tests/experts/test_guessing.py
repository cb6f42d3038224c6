"""Likely experts are sent before they are asked for, and no guess changes a result."""

import math
import random

import pytest
import torch

import aimdo
from aimdo_core.engine import packing_trials
from aimdo_core.experts import guessing, sending
from support.mixtures import Mixture, inputs, short_of_room, uploaded_by

pytestmark = pytest.mark.no_fake_driver


@pytest.fixture
def host(monkeypatch):
    """How far it is ahead of the GPU as each pass ends, as a share of the pass."""
    state = {"ahead": 0.9}
    monkeypatch.setattr(packing_trials, "SET_UP_SECONDS", math.inf)
    monkeypatch.setattr(guessing, "STACKS_PER_SPARE", 8)
    monkeypatch.setattr(sending, "seconds_behind", lambda *_: (state["ahead"], 1.0))
    monkeypatch.setattr(sending, "bus_bytes_per_second", lambda _: 1000)
    return state


@pytest.fixture
def pair(card, host):
    return lambda: short_of_room(Mixture(card), card, 6)


def tokens(count):
    chance = random.Random(0)
    return [chance.sample(range(16), 2) for _ in range(count)]


def stacks_of(model):
    return [each._weight.segment.cached for each in model.parameters() if each.dim() == 3]


def guessed_for(stack):
    """The slices whose first tiles were sent last."""
    stack.binding.cache.device.wait()
    tags = stack.binding.cache.guesses._spare.tags.tolist()
    first, size = stack.locked.address, stack.stack.row_bytes
    return {at for at in range(stack.stack.slices) if first + at * size in tags}


def test_it_learns_which_slices_follow_which(card, pair, weight_form):
    both = pair()
    uploaded_by(both, card, tokens(70))
    last = stacks_of(both[1])[-1]
    for first in last.binding.entries.absent()[:5]:
        both[1].layers[-1].up[torch.tensor([first], device=card.device)]
        assert first in guessed_for(last)


def test_what_was_sent_ahead_is_what_the_next_stack_gets(card, pair):
    """Its bytes in RAM are spoilt after the guess, so only the spare memory has the right ones."""
    plain, model = both = pair()
    uploaded_by(both, card, tokens(70))
    up, down = model.layers[0].up, model.layers[0].down
    stack = down._weight.segment.cached
    ids = torch.tensor(stack.binding.entries.absent()[:2], device=card.device)
    up[ids]
    card.context.wait()
    stack.locked.host.data.bitwise_not_()
    assert torch.equal(down[ids], plain.layers[0].down[ids])
    card.context.wait()
    stack.locked.host.data.bitwise_not_()


@torch.no_grad()
def test_write_between_a_guess_and_its_use_is_seen(card, pair):
    both = pair()
    uploaded_by(both, card, tokens(70))
    ids = torch.tensor(stacks_of(both[1])[1].binding.entries.absent()[:2], device=card.device)
    seen = []
    for model in both:
        model.layers[0].up[ids]
        model.layers[0].down[:, 0].fill_(3)
        seen.append(model.layers[0].down[ids])
    assert torch.equal(*seen)


@torch.no_grad()
def test_stacks_may_be_read_in_any_order_and_under_any_limit(card, pair):
    both, chance = pair(), random.Random(1)
    uploaded_by(both, card, tokens(20))
    for chosen in tokens(40):
        aimdo.configure(vram_limit=chance.choice([4, 6, 12]) * card.unit)
        layer, name = chance.randrange(3), chance.choice(["up", "down"])
        _, [ids, *_] = inputs(both[1], card, chosen)
        assert torch.equal(*(getattr(each.layers[layer], name)[ids] for each in both))
        uploaded_by(both, card, [chosen])


def test_nothing_is_guessed_while_the_host_sets_the_pace(card, pair, host):
    host["ahead"], both = 0.05, pair()
    uploaded_by(both, card, tokens(30))
    assert not any(map(guessed_for, stacks_of(both[1])))
