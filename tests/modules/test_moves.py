"""`offload` and `restore` part a model from its former tensors, as `.cuda()` and `.cpu()` do."""

import copy
import gc

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.device.device import Device
from support.models import input_for, plain_and_offloaded, stack


def from_array(layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(array)
    return torch.from_numpy(array)


HOLDERS = {
    "state dict": lambda layer: layer.state_dict()["weight"],
    "data": lambda layer: layer.weight.data,
    "view": lambda layer: layer.weight.detach()[100:],
    "array": lambda layer: torch.from_numpy(layer.weight.detach().numpy()),
    "array that it was made of": from_array,
}


@pytest.mark.parametrize("holder", HOLDERS)
@torch.no_grad()
def test_tensor_from_before_offloading_is_not_the_models(card, holder):
    model = stack(6)
    held = HOLDERS[holder](model[1])
    plain, model = plain_and_offloaded(model, card, "3MiB")
    x, expected = input_for(plain, card), held * 2
    held.mul_(2)
    assert torch.equal(model(x), plain(x))
    model[1].weight.zero_()
    assert torch.equal(held, expected)


@torch.no_grad()
def test_weights_that_nobody_else_holds_are_never_copied(card):
    model = stack(6)
    addresses = [layer.weight.data_ptr() for layer in model]
    aimdo.offload(model)(input_for(model, card))
    model[1].weight.copy_(torch.ones(model[1].weight.shape))
    assert [layer.weight.data_ptr() for layer in aimdo.restore(model)] == addresses


def test_lack_of_ram_for_the_copy_names_the_remedy_and_loses_nothing(card, monkeypatch):
    model = stack(2)
    state = model.state_dict()
    monkeypatch.setattr(Device, "system_has_ram_for", lambda *_: False)
    with pytest.raises(aimdo.ExhaustedError, match="delete the state dict"):
        aimdo.offload(model)
    assert type(model[0].weight) is nn.Parameter
    assert torch.equal(model[0].weight, state["0.weight"])
    del state
    gc.collect()
    aimdo.offload(model)


@pytest.mark.parametrize("holder", ["state dict", "data", "view"])
@torch.no_grad()
def test_tensor_from_before_a_restore_is_not_the_models(card, holder):
    model = aimdo.offload(stack(2))
    held = HOLDERS[holder](model[1])
    weight, expected = aimdo.restore(model)[1].weight, held.clone()
    weight.fill_(1)
    assert torch.equal(held, expected)
    held.zero_()
    assert weight.eq(1).all()


def by_update(module):
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module))
    return duplicate


def by_items(module):
    duplicate = object.__new__(type(module))
    duplicate.__dict__ = {name: value for name, value in vars(module).items()}  # noqa: C416
    return duplicate


@pytest.mark.parametrize("whole", [False, True], ids=["a layer", "the model"])
@pytest.mark.parametrize(
    "duplicate", [nn.Module._replicate_for_data_parallel, by_update, by_items, copy.copy]
)
@torch.no_grad()
def test_shallow_copy_runs_and_saves_its_own_weights(card, duplicate, whole):
    def use(model):
        layer = duplicate(model[0])
        layer._parameters = {"weight": model[0].weight * 2, "bias": None}
        replica = duplicate(model) if whole else layer
        replica._modules = {"0": layer} if whole else {}
        return replica(x), *(each.cpu() for each in replica.state_dict().values()), model(x)

    plain, model = plain_and_offloaded(stack(2), card)
    x = input_for(plain, card)
    torch.testing.assert_close(use(model), use(plain), rtol=0, atol=0)


@pytest.mark.gpu
def test_replicas_for_data_parallel_give_the_plain_gradients(card):
    plain, model = plain_and_offloaded(stack(4), card)
    x = input_for(plain, card)
    for each in (plain, model):
        nn.parallel.replicate(each, [0])[0](x).sum().backward()
    assert torch.equal(model[1].weight.grad, plain[1].weight.grad)


@pytest.mark.parametrize("kind", ["parameter", "state dict"])
def test_tensor_may_be_rebuilt_through_its_class(card, kind):
    layer = aimdo.offload(stack(1))[0]
    old = layer.weight if kind == "parameter" else nn.Parameter(layer.state_dict()["weight"])
    new = type(old)(old.to("meta"), **vars(old) | {"requires_grad": False})
    assert (type(new), new.is_meta, new.requires_grad) == (nn.Parameter, True, False)
    assert type(type(layer.state_dict()["weight"])(torch.ones(2).long())) is torch.Tensor


@torch.no_grad()
def test_transposing_a_state_dicts_tensor_in_place_leaves_the_model(card):
    plain, model = plain_and_offloaded(stack(1), card)
    for each in (plain, model):
        each.state_dict()["0.weight"].t_()[0].zero_()
    assert torch.equal(model[0].weight, plain[0].weight)


def test_optimiser_keeps_its_parameters_through_an_offload_under_autocast(card):
    model = stack(2)
    before = list(model.parameters())
    with torch.autocast("cpu"):
        model(torch.ones(512))
        aimdo.offload(model)
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert aimdo.stats(model).weight_bytes == 2 << 20
