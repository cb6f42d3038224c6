"""What torch reads off a weight besides its values, and the transforms that hide what it saves."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import aimdo
from aimdo_core.tensor import dispatch
from support.models import MODES, input_for, plain_and_offloaded, stack

pytestmark = pytest.mark.usefixtures("weight_form")

_library = torch.library.Library("aimdo_tests", "DEF")
_library.define("requires_grad(Tensor weight) -> bool")
_library.impl("requires_grad", lambda weight: weight.requires_grad, "CompositeExplicitAutograd")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frozen", [False, True])
def test_tied_output_layer_shows_matmul_the_same_flag(card, monkeypatch, frozen, mode):
    """matmul picks its kernel by it. Whether that changes a bit depends on the processor."""
    tied = nn.Sequential(nn.Embedding(512, 512), nn.Linear(512, 512, bias=False))
    tied[1].weight = tied[0].weight
    plain, model = plain_and_offloaded(tied.requires_grad_(not frozen), card, None)
    stock, flags = functional.linear, []

    def linear(input, weight, bias):
        flags.append(weight.t().requires_grad)
        return stock(input, weight, bias)

    monkeypatch.setattr(functional, "linear", linear)
    rows = torch.arange(4, device=card.device)
    with mode():
        for _ in range(3):
            assert torch.equal(model(rows), plain(rows))
    assert flags == [not frozen] * 6


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("frozen", [False, True])
def test_any_kernel_sees_the_same_flag(card, frozen, mode):
    model = aimdo.offload(stack(1).requires_grad_(not frozen))
    with mode():
        assert torch.ops.aimdo_tests.requires_grad(model[0].weight) is not frozen


def with_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x.detach(), x))).tangent


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x.detach(),), (x,))[1],
    "dual": with_tangent,
    "grad": lambda model, x: torch.func.grad(lambda y: (model(x) * y).sum())(x),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@torch.no_grad()
def test_transform_gives_the_same_output(card, transform):
    plain, model = plain_and_offloaded(stack(8), card, "4MiB")
    run, x = TRANSFORMS[transform], input_for(model, card)
    assert torch.equal(run(model, x), run(plain, x))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_gradient_through_a_transform_does_not_read_reused_memory(card, transform):
    pair = plain_and_offloaded(stack(8).requires_grad_(False), card, "4MiB")
    x = input_for(pair[0], card).requires_grad_()
    expected, got = (torch.autograd.grad(TRANSFORMS[transform](m, x).sum(), x)[0] for m in pair)
    assert torch.equal(got, expected)


class Router(nn.Module):
    """It applies its weight itself, or through its layer. That may be given a tangent."""

    def __init__(self, is_bare):
        super().__init__()
        self.layer, self.is_bare = nn.Linear(512, 512, bias=False), is_bare

    def forward(self, x, tangent=None):
        weight = self.layer.weight
        weight = weight if tangent is None else forward_ad.make_dual(weight, tangent)
        if self.is_bare:
            return functional.linear(x, weight)
        return torch.func.functional_call(self.layer, {"weight": weight}, (x,))


@pytest.mark.parametrize("is_bare", [False, True])
@torch.no_grad()
def test_tangent_of_a_weight_is_kept_without_gradients(card, is_bare):
    pair = plain_and_offloaded(Router(is_bare), card)
    x, tangent = torch.randn(2, 512, 512, device=card.device)
    for _ in range(3):
        with forward_ad.dual_level():
            assert torch.equal(*(forward_ad.unpack_dual(m(x, tangent)).tangent for m in pair))


@torch.no_grad()
def test_bare_linear_is_spared_dispatch_once_its_work_is_known(card, monkeypatch, weight_form):
    plain, model = plain_and_offloaded(Router(is_bare=True), card)
    x, dispatched = torch.randn(2, 3, 512, device=card.device), []
    model(x)
    monkeypatch.setattr(dispatch, "traits_of", dispatched.append)
    assert torch.equal(model(x), plain(x))
    assert dispatched == []
