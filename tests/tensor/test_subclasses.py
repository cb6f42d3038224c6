"""Tensors of a class that holds its own bytes, made in each of the ways that libraries use."""

import copy
import pickle

import pytest
import torch
from torch import nn

import aimdo
from support.models import MODES, streaming


class Scaled(nn.Parameter):
    """Every result has the class, which it calls by name."""

    def __new__(cls, data, requires_grad=False, scale=None):
        self = torch.Tensor._make_subclass(cls, data, requires_grad)
        self.scale = scale
        return self

    def widened(self):
        return torch.Tensor._make_subclass(torch.Tensor, self).float() * self.scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        scale = getattr(args[0], "scale", None)
        return Scaled(result, scale=scale) if isinstance(result, torch.Tensor) else result


class Disguised(torch.Tensor):
    """It misreports its shape, and is its own copy, as some GGUF tensors are."""

    def __new__(cls, data, *, scale):
        return super().__new__(cls, data)

    def __init__(self, data, *, scale):
        self.scale = scale

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        moved.scale = self.scale
        return moved

    def detach(self):
        return self

    clone = detach
    shape = property(lambda self: torch.Size([1024, 1024]))

    def widened(self):
        return (self.view(-1).view(512, 512).float() * self.scale).as_subclass(torch.Tensor)


def as_parameter(tensor):
    return tensor if isinstance(tensor, Scaled) else nn.Parameter(tensor, requires_grad=False)


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        codes = torch.randint(-99, 99, (512, 512), dtype=torch.int32)
        self.weight = as_parameter(kind(codes, scale=1e-3))

    def forward(self, x):
        return (x @ self.weight.to(x.device).widened()).tanh()


@pytest.fixture(params=[Scaled, Disguised])
def pair(request, card):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Layer(request.param) for _ in range(12)))

    aimdo.configure(vram_limit="8MiB")
    models = [build().to(card.device), aimdo.offload(build())]
    yield models
    models.clear()


@pytest.fixture
def x(card):
    return torch.randn(2, 512, device=card.device)


@pytest.mark.parametrize("mode", MODES)
def test_it_streams_and_keeps_its_class(pair, x, mode):
    plain, model = pair
    model.to(x.device)
    with streaming(model), mode():
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    kind, weight = type(plain[0].weight), model[0].weight
    assert isinstance(weight, kind)
    assert isinstance(weight, nn.Parameter)
    assert (weight.scale, weight.shape, weight.device) == (1e-3, plain[0].weight.shape, x.device)
    assert isinstance(weight[:2], kind)
    assert type(weight + 1) is kind
    assert aimdo.restore(model)[0].weight is weight
    assert (type(weight), weight.scale) == (kind, 1e-3)
    assert torch.equal(model.to(x.device)(x), plain(x))


@torch.no_grad()
def test_it_is_written_copied_and_replaced(pair, x):
    plain, model = pair
    duplicate, before = copy.deepcopy(model), plain(x)
    for each in pair:
        each[0].weight.add_(3)
        each[1].weight.data = each[1].weight.data // 2
        torch.manual_seed(1)
        each[2].weight = Layer(type(plain[0].weight)).weight
        each[3].weight = as_parameter(type(each[3].weight)(each[3].weight.data, scale=0.002))
    assert torch.equal(model(x), plain.to(x.device)(x))
    assert torch.equal(duplicate(x), before)
    assert aimdo.stats(model).kept_names == ()
    if isinstance(plain[0].weight, Disguised):  # the other cannot be pickled at all
        assert b"aimdo" not in pickle.dumps(model)
