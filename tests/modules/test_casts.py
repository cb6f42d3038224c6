"""Casts of one layer: those that are undone after its call, and those that last."""

import pytest
import torch

import aimdo
from support.models import input_for, plain_and_offloaded, stack


def cast_for_each_call(model, storage):
    for layer in model:
        layer.register_forward_pre_hook(lambda layer, _: layer.to(torch.float32) and None)
        layer.register_forward_hook(lambda layer, *_: layer.to(storage) and None)


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_cast_that_is_undone_leaves_the_host_copy_alone(card, storage, mode):
    source = stack(4)
    x = input_for(source, card)
    plain, model = plain_and_offloaded(source.to(storage), card, None)
    weights = [layer.weight._weight for layer in model]
    for each in (plain, model):
        cast_for_each_call(each, storage)
    for _ in range(3):
        with mode():
            assert torch.equal(model(x), plain(x))
    assert [layer.weight._weight for layer in model] == weights
    assert aimdo.stats(model).uploaded_bytes == aimdo.stats(model).weight_bytes


@pytest.mark.parametrize(
    "between",
    [
        lambda layer: layer.weight.data.mul_(1.5),
        lambda layer: layer.weight[3].copy_(torch.ones(512)),
        lambda layer: setattr(layer.weight, "data", layer.weight * 2),
        lambda layer: layer.state_dict()["weight"].add_(1),
    ],
)
@torch.no_grad()
def test_write_between_two_casts_is_kept(card, between):
    plain, model = plain_and_offloaded(stack(2).bfloat16(), card)
    for each in (plain, model):
        between(each[0].to(torch.float32))
        each[0].to(torch.bfloat16)
    assert torch.equal(model[0].weight, plain[0].weight)


@torch.no_grad()
def test_cast_that_loses_bits_is_not_undone(card):
    plain, model = plain_and_offloaded(stack(2).half(), card)
    for each in (plain, model):
        each[0].to(torch.bfloat16).to(torch.float16)
    assert torch.equal(model[0].weight, plain[0].weight)


@torch.no_grad()
def test_casts_that_last_are_offloaded(card):
    plain, model = plain_and_offloaded(stack().bfloat16(), card)
    for layer in (*plain, *model):
        layer.to(torch.float32)
    assert sum(bool(layer.weight._weight.shared) for layer in model) <= 1
    x = input_for(model, card)
    assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).weight_bytes == sum(layer.weight.nbytes for layer in plain)
