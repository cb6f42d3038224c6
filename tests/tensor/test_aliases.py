"""What shares a weight's memory on the plain model shares it here, and what is a copy is a copy."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, Runner, input_for, plain_and_offloaded, stack


@pytest.fixture(params=["3MiB", None], ids=["streaming", "resident"])
def pair(request, card):
    both = list(plain_and_offloaded(stack(6), card, request.param))
    yield both
    both.clear()


def agree(pair, card):
    x = input_for(pair[0], card)
    with torch.no_grad():
        return all(torch.equal(pair[0](x), pair[1](x)) for _ in range(2))


def train(model, x):
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


WRITES = {
    "itself": lambda tensor: tensor.mul_(2),
    "data": lambda tensor: tensor.data.mul_(2),
    "row": lambda tensor: tensor.detach()[3].data.zero_(),
    "out": lambda tensor: torch.neg(tensor, out=tensor.data),
    "foreach": lambda tensor: torch._foreach_mul_([tensor.data], 2),
    "cast_to_the_same": lambda tensor: tensor.to(torch.float32).data.neg_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_kept_state_dict_is_the_models_memory(card, pair, write, mode):
    states, x = [each.state_dict() for each in pair], input_for(pair[0], card)
    for _ in range(2):
        assert agree(pair, card)
        for state in states:
            with mode():
                WRITES[write](state["2.weight"])
        assert agree(pair, card)
        for each in pair:
            train(each, x)
        assert all(torch.equal(states[0][k].cpu(), states[1][k].cpu()) for k in states[0])


def test_state_dict_costs_no_upload_whether_it_is_kept_or_saved(card):
    run = Runner(card)
    run.step()
    state = run.model.state_dict()
    torch.save(state, io.BytesIO())
    assert sum(tensor.sum().item() for tensor in state.values())
    assert (run.step(), run.step()) == (0, 0)


def test_kept_array_is_the_models_memory_until_it_is_dropped(card, caplog):
    run = Runner(card, 4)
    array, original = run.model.state_dict()["1.weight"].numpy(), run.expected
    run.step(2)
    array *= -1
    run.model[1].bias.data.neg_()
    with torch.no_grad():
        run.expected = copy.deepcopy(run.model)(run.x)
    assert not torch.equal(run.expected, original)
    assert run.step(2) == MIB
    assert caplog.text.count("holds the raw memory") == 1
    del array
    assert run.step(2) == 0


SNAPSHOTS = {
    "clone": lambda tensor: tensor.clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)),
    "cpu": lambda tensor: tensor.cpu(),
    "detach_cpu": lambda tensor: tensor.detach().cpu(),
    "data_to": lambda tensor: tensor.data.to("cpu"),
    "slice_to": lambda tensor: tensor[:9].to(device="cpu", dtype=torch.float32),
}


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_snapshot_follows_training_only_if_the_plain_models_does(card, pair, snapshot):
    taken = [SNAPSHOTS[snapshot](each.state_dict()["1.weight"]) for each in pair]
    x = input_for(pair[0], card)
    for each in pair:
        train(each, x)
    assert torch.equal(taken[0].cpu(), taken[1].cpu())


def test_state_dict_serves_other_models_while_its_own_streams(card):
    plain, model = plain_and_offloaded(stack(6), card, "3MiB")
    for _ in range(2):
        assert agree((plain, model), card)  # which page-locks those that stream
    state = model.state_dict()
    copied, assigned, offloaded = stack(6).to(card.device), stack(6), aimdo.offload(stack(6))
    copied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    offloaded.load_state_dict(state)
    model.load_state_dict(state)
    for other in (copied, assigned.to(card.device), offloaded, model):
        assert agree((plain, other), card)
    assert torch.equal(state["5.weight"][-2:].to(card.device), plain[5].weight[-2:])


@pytest.mark.no_fake_driver
def test_sending_a_state_dict_to_another_process_frees_nothing_of_ours(card):
    plain, model = plain_and_offloaded(stack(6), card, "3MiB")
    assert agree((plain, model), card)
    sent = pickle.loads(ForkingPickler.dumps(model.state_dict()["5.weight"]))
    assert torch.equal(sent, plain[5].weight.cpu())
    assert agree((plain, model), card)


def test_tied_weights_are_saved_once(card):
    model = stack(2)
    model[1].weight = model[0].weight
    file = io.BytesIO()
    torch.save(aimdo.offload(model).state_dict(), file)
    assert file.tell() < 1.1 * MIB


@torch.no_grad()
def test_tensor_given_as_data_is_the_weight_for_as_long_as_it_is_held(card, pair):
    held = [torch.eye(513, 512, device=card.device) for _ in pair]
    for each, values in zip(pair, held, strict=True):
        each[1].weight.data = values[1:]
    for write in (lambda t, m: t.data.add_(0.01), lambda t, m: m[1].weight[4].mul_(3)):
        assert agree(pair, card)
        for values, each in zip(held, pair, strict=True):
            write(values, each)
        assert torch.equal(*held)
        assert torch.equal(*(each.state_dict()["1.weight"].cpu() for each in pair))
    for values in held:
        values.neg_()
    del held, values
    assert agree(pair, card)
    assert pair[1][1].weight._weight.shared is None


@torch.no_grad()
def test_parts_of_one_vector_go_home_once_it_is_dropped_unless_they_overlap(card, pair):
    for each in pair:
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(each[:2].parameters()) * 2, each[:2].parameters()
        )
        each[0].bias.data, each[1].bias.data = each[0].bias.clone(), each[1].bias.clone()
        each[2].weight.data = each[3].weight.data = torch.eye(512, device=card.device)
    assert agree(pair, card)
    for each in pair:
        each[2].weight.mul_(2)
    assert agree(pair, card)
    assert [bool(layer.weight._weight.shared) for layer in pair[1][:4]] == [
        False,
        False,
        True,
        True,
    ]


def test_casting_every_weight_does_not_gather_them_on_the_device(card):
    model = aimdo.offload(stack(12))
    for layer in model:
        layer.weight.data = layer.weight.data.half()
        assert sum(bool(each.weight._weight.shared) for each in model) == 1
    assert not any(layer.weight._weight.shared for layer in model.float())


@pytest.mark.parametrize(
    "take", [lambda plain, t: setattr(plain, "data", t), torch.Tensor.set_], ids=["data", "set_"]
)
def test_plain_tensor_that_takes_a_state_dicts_memory_is_the_models(card, pair, take):
    held = []
    for model in pair:
        given = model.state_dict()["2.weight"]
        held.append(torch.empty(0, device=given.device))
        take(held[-1], given)
    for _ in range(2):
        assert agree(pair, card)
        for tensor in held:
            tensor.mul_(-2)
    assert agree(pair, card)
