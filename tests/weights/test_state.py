"""The states of a weight, as users bring them about."""

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.weights.weight import State
from support.models import input_for, plain_and_offloaded, stack

pytestmark = pytest.mark.usefixtures("no_gradients")


def test_weight_is_shared_while_the_program_holds_its_memory_and_gone_once_restored(card):
    plain, model = plain_and_offloaded(stack(2), card)
    x, values = input_for(model, card), plain[0].weight.detach().clone()
    model[0].weight.data = values
    weight = model[0].weight._weight
    assert torch.equal(model(x), plain(x))
    assert weight.state is State.SHARED
    del values
    assert torch.equal(model(x), plain(x))
    assert (weight.state, weight.shared) == (State.ON_HOST, None)
    view = model[0].weight.detach()
    aimdo.restore(model)
    assert weight.state is State.GONE
    assert torch.equal(view + 0, plain[0].weight)


def test_cast_that_is_restored_never_joins_its_model(card):
    plain, model = plain_and_offloaded(stack(2).half(), card)
    view = model[0].to(torch.float32).weight.detach()
    weight = view._weight
    assert weight.state is State.CAST
    aimdo.restore(model)
    assert torch.equal(model[0].weight, plain[0].weight.float().cpu())
    view.mul_(2)
    assert (weight.state, len(weight.model.segments)) == (State.GONE, 0)
    assert torch.equal(view + 0, 2 * plain[0].weight.float())


def test_view_of_a_restored_layer_takes_no_room_from_the_rest(card):
    plain, model = plain_and_offloaded(stack(4), card)
    x, view = input_for(model, card), model[2].weight.detach()
    model(x)
    aimdo.restore(model[2]).to(card.device)
    assert torch.equal(model(x), plain(x))
    weight = view._weight
    assert weight.segment.slot is None
    assert weight.model.placement.stored_bytes == 3 * weight.size


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(512, 512))

    def forward(self):
        return self.total.add_(1).sum()


def test_buffer_that_a_pass_writes_to_is_kept_for_good(card):
    plain, model = plain_and_offloaded(Counting(), card)
    weight = dict(model.named_buffers())["total"]._weight
    assert weight.state is State.ON_HOST
    assert torch.equal(model(), plain())
    assert (weight.state, len(weight.model.segments)) == (State.KEPT, 0)
    weight.remove()
    assert weight.state is State.KEPT
