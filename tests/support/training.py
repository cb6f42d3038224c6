"""A training loop as people write it, and a card that is too small for its state."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aimdo


def width_for(card):
    """Of a square float32 weight that takes one of the card's units."""
    return int((card.unit // 4) ** 0.5)


class Residual(nn.Module):
    """Its first weight is its last too."""

    def __init__(self, width, depth=12, checkpointing=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head, self.checkpointing = nn.Linear(width, width, bias=False), checkpointing
        self.head.weight = self.layers[0].weight

    def forward(self, x):
        for layer in self.layers:

            def block(x, layer=layer):
                return x + layer(x).tanh()

            if self.checkpointing is None:
                x = block(x)
            else:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=self.checkpointing)
        return self.head(x)


def train(card, model, optimiser, *, steps=3, batches=1, rows=8, after_backward=None):
    """Returns the losses."""
    generator, losses = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        for _ in range(batches):
            x = torch.randn(rows, model.head.in_features, generator=generator).to(card.device)
            loss = model(x).square().mean()
            loss.backward()
            losses.append(loss.item())
        if after_backward:
            after_backward(model)
        optimiser.step()
        optimiser.zero_grad()
    return losses


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def shrink(card, free_units):
    aimdo.configure(headroom=card.unit)
    card.leave_free((free_units + 1) * card.unit + card.context.plan.ring_bytes)


def agree(card, model, run, free_units=12):
    """`run` trains a model, and returns what else is to be equal. Returns the offloaded one."""
    plain = copy.deepcopy(model).to(card.device)
    expected = run(plain)
    weights = [each.detach().cpu() for each in plain.parameters()]
    assert not any(map(torch.equal, weights[:1], model.parameters()))
    del plain
    aimdo.offload(model)
    shrink(card, free_units)
    with card.counting_tensors():
        assert run(model) == expected
    assert all(map(torch.equal, (each.cpu() for each in model.parameters()), weights))
    return model
