"""Layers that compute their weight from others: weight norm, spectral norm and pruning."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import aimdo
from support.models import MIB, input_for, stack, streaming

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LAYERS = 6
HOOKS = {
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.random_unstructured(layer, "weight", 0.1),
}


def pair_with(change, card, *, afterwards=False):
    def build(move):
        torch.manual_seed(0)
        model = move(stack(LAYERS)) if afterwards else stack(LAYERS)
        for layer in model:
            change(layer)
        return model if afterwards else move(model)

    aimdo.configure(vram_limit="4MiB")
    return build(lambda model: model.to(card.device)), build(aimdo.offload)


def check(plain, model, x):
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hook", HOOKS)
def test_computed_weights_take_no_memory_and_read_as_the_plain_ones(card, hook, mode):
    plain, model = pair_with(HOOKS[hook], card)
    x, kept = input_for(plain, card), []
    model[-1].register_forward_hook(lambda *_: kept.append(aimdo.stats(model).kept_bytes))
    with mode():
        check(plain, model, x)
    assert (kept[-1], aimdo.stats(model).kept_bytes) == (MIB, 0)
    with torch.no_grad():  # which they do not follow until the next call
        for tensor in (*plain.parameters(), *model.parameters()):
            tensor.add_(0.001)
    for ours, theirs in zip(model, plain, strict=True):
        assert torch.equal(ours.weight, theirs.weight)
    assert aimdo.stats(model).kept_bytes == 0
    with mode():
        check(plain, model, x)


USES = {
    "view": lambda layer: layer.weight.t()[3:9] @ layer.bias,
    "write": lambda layer: (layer.weight.data[2].zero_(), layer.weight + 0)[1],
    "assign": lambda layer: (setattr(layer.weight, "data", layer.bias + 1), layer.weight + 0)[1],
    "transpose": lambda layer: (layer.weight.t_(), layer.weight + 0)[1],
    "array": lambda layer: torch.from_numpy(layer.weight.cpu().numpy()),
    "list": lambda layer: torch.tensor(layer.weight[0].tolist()),
    "text": lambda layer: torch.tensor(list(repr(layer.weight).encode())),
    "copy": lambda layer: copy.deepcopy(layer).weight + 0,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)).weight,
}


@torch.no_grad()
def test_any_use_of_a_computed_weight(card):
    plain, model = pair_with(nn.utils.weight_norm, card)
    x = input_for(plain, card)
    for name, use in USES.items():
        model(x), plain(x)
        assert torch.equal(use(model[1]), use(plain[1])), name
    weight = aimdo.restore(model)[2].weight
    assert type(weight) is torch.Tensor
    assert torch.equal(weight, plain[2].weight.cpu())


@torch.no_grad()
def test_it_is_computed_again_under_the_autocast_of_its_call(card):
    plain, model = pair_with(nn.utils.spectral_norm, card)
    x = input_for(plain, card)
    with torch.autocast(card.device.type, torch.bfloat16):
        assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).kept_bytes == 0
    assert torch.equal(model[1].weight, plain[1].weight)
    assert not torch.is_autocast_enabled(card.device.type)


@torch.no_grad()
def test_one_that_its_layer_writes_to_stays_and_is_counted(card):
    def mask(layer, inputs):
        layer.weight.data[0] = 0

    plain, model = pair_with(nn.utils.weight_norm, card)
    for each in (plain, model):
        each[1].register_forward_pre_hook(mask)
    check(plain, model, input_for(plain, card))
    assert torch.equal(model[1].weight, plain[1].weight)
    assert aimdo.stats(model).kept_names == ("1.weight",)


def test_those_that_autograd_needs_stay_and_are_counted(card):
    plain, model = pair_with(nn.utils.weight_norm, card)
    x = input_for(plain, card)
    for each in (plain, model):
        each(x).sum().backward()
    assert torch.equal(model[1].weight_v.grad, plain[1].weight_v.grad)
    model[0].alias, model[0].table = model[1].weight.t(), torch.ones(512, 512, device=card.device)
    assert aimdo.stats(model).kept_bytes == (LAYERS + 1) * MIB


def fold(layer):
    parametrize.remove_parametrizations(layer, "weight")


FOLDS = {
    "weight norm": (parametrizations.weight_norm, fold),
    "spectral norm": (parametrizations.spectral_norm, fold),
    "older weight norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "older spectral norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "pruning": (HOOKS["pruning"], lambda layer: prune.remove(layer, "weight")),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    ("kind", "afterwards"), [*((kind, False) for kind in FOLDS), ("weight norm", True)]
)
def test_weights_stay_offloaded_when_they_are_folded(card, kind, afterwards, mode):
    add, remove = FOLDS[kind]
    plain, model = pair_with(add, card, afterwards=afterwards)
    x = input_for(plain, card)
    with torch.no_grad():
        check(plain, model, x)
    with mode():
        for layer in (*plain, *model):
            remove(layer)
    assert aimdo.stats(model).kept_bytes == 0
    with torch.no_grad():
        check(plain, model, x)
    assert aimdo.stats(model).weight_bytes == LAYERS * MIB
    assert dict(model.named_buffers()).keys() == dict(plain.named_buffers()).keys()
