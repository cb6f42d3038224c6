"""A move to where a weight already is, which applications make before each use."""

import pytest
import torch
from torch import nn

import aimdo
from support.models import MODES, stack
from tensor.test_subclasses import Disguised, Scaled

MOVES = {
    "device": lambda each, like: each.to(like.device),
    "its type": lambda each, like: each.to(like.device.type, non_blocking=True),
    "device and dtype": lambda each, like: each.to(device=like.device, dtype=like.dtype),
    "tensor": lambda each, like: each.to(like),
    "float": lambda each, like: each.float(),
}


def model_with_every_kind():
    model = stack(3)
    model[0].register_buffer("table", torch.ones(512, 512))
    model[1].weight = Scaled(model[1].weight.data, scale=2)
    model[2].weight = nn.Parameter(Disguised(model[2].weight.data, scale=2), requires_grad=False)
    return aimdo.offload(model)


@pytest.mark.parametrize("mode", MODES)
def test_move_to_its_own_device_uploads_nothing(card, mode):
    model, like = model_with_every_kind(), torch.ones(1, device=card.device)
    tensors = [*model.buffers(), *(layer.weight for layer in model)]
    with mode():
        for move in MOVES.values():
            for each in (model, *model, *tensors):
                move(each, like)
        for each in tensors:
            each.type_as(like), like.type_as(each)
    figures = aimdo.stats(model)
    assert (figures.weight_bytes, figures.uploaded_bytes) == (4 << 20, 0)
