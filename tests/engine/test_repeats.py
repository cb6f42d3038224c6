"""Weights that are used twice in a row, as under gradient checkpointing."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aimdo
from aimdo_core.engine.model import models_on
from support.models import MIB, plain_and_offloaded, stack

BLOCKS, LAYERS = 12, 6


class Blocks(nn.Sequential):
    checkpointing = True

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return x


def both_in_blocks(card, depth=LAYERS):
    layers = stack(BLOCKS * LAYERS).requires_grad_(False)
    blocks = (layers[at : at + depth].append(nn.Tanh()) for at in range(0, len(layers), depth))
    return plain_and_offloaded(Blocks(*blocks), card, "36MiB")


def uploads_in_a_step(card, plain, model):
    """As a multiple of what is not resident."""
    x = torch.randn(2, 512, device=card.device, requires_grad=True)
    before = aimdo.stats(model).uploaded_bytes
    gradients = [torch.autograd.grad(each(x).sum(), x)[0] for each in (plain, model)]
    assert torch.equal(*gradients)
    after = aimdo.stats(model)
    return (after.uploaded_bytes - before) / (after.weight_bytes - after.resident_bytes)


def test_one_upload_serves_recomputation_and_backward(card):
    pair = both_in_blocks(card)
    uploads = [uploads_in_a_step(card, *pair) for _ in range(8)]
    assert max(uploads[-3:]) < 2.1
    training = aimdo.stats(pair[1]).resident_bytes
    with torch.no_grad():
        for _ in range(8):
            pair[1](torch.randn(2, 512, device=card.device))
    assert aimdo.stats(pair[1]).resident_bytes > training


def test_turning_round_is_no_reason_for_a_larger_ring(card):
    pair = both_in_blocks(card, depth=2)
    for _ in range(8):
        uploads_in_a_step(card, *pair)
    (model,) = models_on(card.context)
    before = model.placement.transfers()
    uploads_in_a_step(card, *pair)
    after = model.placement.transfers()
    assert after.repeated_bytes > before.repeated_bytes
    assert after.resent_bytes == before.resent_bytes


def test_optimisers_step_is_no_reason_for_a_larger_ring(card):
    _, model = both_in_blocks(card, depth=2)
    optimiser = torch.optim.SGD(model.requires_grad_().parameters())
    (ours,) = models_on(card.context)
    for _ in range(3):
        model(torch.randn(2, 512, device=card.device)).sum().backward()
        before = ours.placement.transfers()
        optimiser.step()
    after = ours.placement.transfers()
    assert after.repeated_bytes > before.repeated_bytes
    assert after.resent_bytes <= before.resent_bytes


def test_ring_stays_small_without_checkpointing(card):
    pair = both_in_blocks(card)
    for each in pair:
        each.checkpointing = False
    uploads_in_a_step(card, *pair)
    planned = card.context.plan.ring_bytes
    assert max(uploads_in_a_step(card, *pair) for _ in range(6)) < 2.5
    assert card.context.plan.ring_bytes == planned


@torch.no_grad()
def test_weight_in_the_ring_serves_again_until_it_is_written(card):
    plain, model = plain_and_offloaded(stack(24), card)
    x = torch.randn(2, 512, device=card.device)
    for _ in range(3):
        model(x)
    for ours, theirs in zip(model, plain, strict=True):
        ours(x)
        before = aimdo.stats(model).uploaded_bytes
        for _ in range(8):
            assert torch.equal(ours(x), theirs(x))
        assert aimdo.stats(model).uploaded_bytes - before <= 4 * MIB  # a ringful of wrong guesses
        for layer in (ours, theirs):
            layer.weight[3] += 1
        assert torch.equal(ours(x), theirs(x))
