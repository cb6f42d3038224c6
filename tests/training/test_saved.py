"""What autograd saves, and what the hooks that show it to us must leave as it was."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import aimdo

WIDTH, DEPTH = 512, 40
widened = weakref.WeakSet()


def product(x, weight):
    widened.add(weight.untyped_storage())
    return x + functional.linear(x, weight)


class Widening(nn.Linear):
    def forward(self, x):
        return product(x, self.weight.to(x.dtype))


class Nibbles(nn.Module):
    """Dequantises in several steps, as GGUF's layers do."""

    def __init__(self):
        super().__init__()
        codes = torch.randint(256, (WIDTH, WIDTH // 2), dtype=torch.uint8)
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.register_buffer("scales", torch.rand(WIDTH, 1) / 512)

    def forward(self, x):
        shifts = torch.tensor([0, 4], dtype=torch.uint8, device=x.device)
        codes = (self.weight[..., None] >> shifts) & 15
        return product(x, (codes.flatten(1).to(torch.int8) - 8) * self.scales)


def widening():
    layers = (Widening(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))
    return nn.Sequential(*layers).to(torch.float8_e4m3fn).requires_grad_(False)


def pair(card, model):
    aimdo.configure(vram_limit="4MiB")
    return copy.deepcopy(model).to(card.device), aimdo.offload(model)


def input_on(card):
    x = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
    return x.to(card.device).requires_grad_()


def gradient(card, model, between=lambda: None):
    x = input_on(card)
    loss = model(x).square().sum()
    between()
    loss.backward()
    return x.grad


@pytest.mark.parametrize(
    "build",
    [widening, lambda: nn.Sequential(*(Nibbles() for _ in range(DEPTH)))],
    ids=["cast", "dequantised"],
)
def test_widened_weights_are_made_again_and_not_kept(card, build):
    plain, model = pair(card, build())
    held = []
    results = [
        gradient(card, each, lambda: held.append(len(widened))) for each in (plain, model, model)
    ]
    assert all(torch.equal(each, results[0]) for each in results)
    assert held == [DEPTH, 0, 0]


def test_frozen_model_is_followed_while_a_hook_needs_gradients(card):
    _, model = pair(card, widening())
    x, shift, held = input_on(card).detach(), input_on(card), []
    model(x)
    assert not any(each.has_trained for each in card.context.clients)
    model[0].register_forward_hook(lambda layer, inputs, output: output + shift)
    for _ in range(2):
        loss = model(x).sum()
        held.append(len(widened))
        loss.backward()
    assert held == [DEPTH - 1, 0]


WRITES = {
    "operator": lambda weight: weight.view(torch.uint8).bitwise_xor_(1),
    "copy": lambda weight: weight.copy_(torch.zeros(weight.shape).to(weight.dtype)),
    "data": lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
}


@pytest.mark.parametrize("name", WRITES)
def test_cast_keeps_the_values_of_its_time(card, name):
    def run(model):
        return gradient(card, model, lambda: [WRITES[name](layer.weight) for layer in model])

    assert torch.equal(*map(run, pair(card, widening())))


@pytest.mark.parametrize("through_data", [False, True])
def test_cast_that_is_written_to_is_kept(card, through_data):
    class Patching(Widening):
        def forward(self, x):
            weight = self.weight.to(x.dtype)
            (weight.data if through_data else weight).mul_(0.5)
            return x + functional.linear(x, weight)

    model = widening()
    for layer in model:
        layer.__class__ = Patching
    assert torch.equal(*(gradient(card, each) for each in pair(card, model)))


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.last, self.call = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), call

    def forward(self, x):
        return self.last(self.call(self, self.first(x)))


def test_write_to_a_saved_tensor_is_still_an_error(card):
    for model in pair(card, Calling(lambda model, x: x.exp().add_(1))):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(card, model)


def test_step_between_the_two_passes_is_still_an_error(card):
    for model in pair(card, Calling(lambda model, x: x)):
        gradient(card, model)
        optimiser = torch.optim.SGD(model.parameters(), foreach=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(card, model, optimiser.step)


class Tagged(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(weight)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        (weight,) = context.saved_tensors
        return gradient * weight.factor, None


def tagged(model, x):
    model.first.weight.factor = 3
    return Tagged.apply(x, model.first.weight)


def with_own_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return x.sin()


@pytest.mark.parametrize(
    "call",
    [tagged, with_own_hooks, lambda model, x: torch.func.grad(lambda y: y.sin().sum())(x)],
    ids=["attributes", "hooks", "torch.func"],
)
def test_code_that_hooks_would_disturb(card, call):
    assert torch.equal(*(gradient(card, each) for each in pair(card, Calling(call))))


def test_programs_own_hooks_around_the_model_get_everything(card):
    def run(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
            return gradient(card, model)

    assert torch.equal(*map(run, pair(card, Calling(lambda model, x: x.sin()))))


def test_second_derivatives(card):
    def run(model):
        x = input_on(card)
        (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    assert torch.equal(*map(run, pair(card, widening())))
