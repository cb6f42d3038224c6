"""A write by index moves about what it changes, and gives the plain model's bits."""

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, plain_and_offloaded, stack


def values(weight, *shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel(), device=weight.device).view(shape)


def ids(weight, *numbers, dtype=torch.int64):
    return torch.tensor(numbers, device=weight.device, dtype=dtype)


def sparse_rows(weight):
    return torch.sparse_coo_tensor(ids(weight, 3, 900)[None], values(weight, 2, 1024), weight.shape)


BY_ROWS = {
    "index_copy_": lambda w: w.index_copy_(0, ids(w, 1000, 3), values(w, 2, 1024)),
    "index_add_": lambda w: w.index_add_(
        0, ids(w, 9, 700, dtype=torch.int32), values(w, 2, 1024), alpha=3
    ),
    "index_fill_": lambda w: w.index_fill_(-2, ids(w, -1, 0), 2),
    "assignment": lambda w: w.__setitem__([5, -5], 1.5),
    "elements": lambda w: w.__setitem__((ids(w, 5, 900), ids(w, 1, 2)), values(w, 2)),
    "accumulating": lambda w: w.index_put_((ids(w, 5, 900, 5),), values(w, 3, 1024), True),
    "a strided view": lambda w: w[1::2, 8:].index_copy_(0, ids(w, 0, 500), values(w, 2, 1016)),
}
SCATTERED = {
    "scatter_": lambda w: w.scatter_(0, ids(w, 3, 900)[None], 7),
    "masked_fill_": lambda w: w.masked_fill_(values(w, 1024, 1).abs() > 0.997, 0),
    "a mask": lambda w: w.__setitem__(values(w, 1024).abs() > 0.997, 0),
    "a transposed view": lambda w: w.T.index_fill_(1, ids(w, 3, 900), 2),
    "a sparse gradient": lambda w: w.add_(sparse_rows(w), alpha=-0.1),
}


@torch.no_grad()
def bytes_for(write, card, limit):
    plain, model = plain_and_offloaded(stack(4, 4 * MIB), card, limit)
    x = torch.randn(2, 1024, device=card.device)
    model(x)
    before = aimdo.stats(model).uploaded_bytes
    for each in (plain, model):
        write(each[1].weight)
    for_writing = aimdo.stats(model).uploaded_bytes - before
    assert torch.equal(model(x), plain(x))
    in_all = aimdo.stats(model).uploaded_bytes - before
    assert torch.equal(aimdo.restore(model)[1].weight, plain[1].weight.cpu())
    return for_writing, in_all


@pytest.mark.parametrize("name", BY_ROWS | SCATTERED)
def test_resident_weight(card, name):
    assert bytes_for((BY_ROWS | SCATTERED)[name], card, None)[1] < MIB / 8


@pytest.mark.parametrize("name", BY_ROWS | SCATTERED)
def test_weight_that_streams(card, name):
    for_writing, _ = bytes_for((BY_ROWS | SCATTERED)[name], card, "9MiB")
    assert for_writing < MIB / 8 or name in SCATTERED


@pytest.mark.sim
@torch.no_grad()
def test_bad_index_fails_as_ever(card):
    plain, model = plain_and_offloaded(nn.Linear(512, 512), card)
    for index in (512, -1):
        for each in (model, plain):
            with pytest.raises(IndexError):
                each.weight.index_copy_(0, torch.tensor([3, index]), torch.ones(2, 512))
    assert torch.equal(model.weight, plain.weight)
