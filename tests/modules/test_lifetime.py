"""An offloaded model that is copied, changed, restored or deleted behaves as a plain one would."""

import copy
import functools
import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import aimdo
from aimdo_core.base import background
from aimdo_core.modules import orphans, records
from support import wait_until
from support.models import MIB, Runner, input_for, plain_and_offloaded, stack

# ---- Copies ----


def call_inner(module, *args):
    return module.inner_forward(*args)


def wrap_forward(module):
    """As accelerate does."""
    module.inner_forward = module.forward
    module.forward = functools.partial(call_inner, module)


def copy_attributes(module):
    duplicate = object.__new__(type(module))
    duplicate.__dict__ = copy.deepcopy(vars(module))
    return duplicate


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy_attributes])
@pytest.mark.parametrize("wrapped", ["never", "before", "after", "between"])
@torch.no_grad()
def test_copy_runs_its_own_weights(card, wrapped, duplicate):
    def use(move):
        torch.manual_seed(0)
        model = stack(3)
        for moment in ("before", "after", "between"):
            if moment == wrapped:
                wrap_forward(model), wrap_forward(model[0])
            if moment == "before" or moment == wrapped == "between":
                move(model)
        other, x = duplicate(model), input_for(model, card)
        other[0].weight.mul_(2)
        return other(x), model(x)

    got, expected = use(aimdo.offload), use(lambda model: model.to(card.device))
    assert all(map(torch.equal, got, expected))
    assert not torch.equal(*got)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("part", [slice(None), 1], ids=["whole", "layer"])
@pytest.mark.parametrize("way", ["trace", "script"])
def test_torchscript_is_refused_with_the_way_round(card, way, part):
    run = Runner(card, 2)
    convert = {"trace": lambda model: torch.jit.trace(model, run.x), "script": torch.jit.script}[
        way
    ]
    with pytest.raises(aimdo.UsageError, match=r"aimdo\.restore"):
        convert(run.model[part])
    run.step()
    assert torch.equal(convert(aimdo.restore(run.model).to(card.device))(run.x), run.expected)


@pytest.mark.parametrize("name", ["linear", "conv1d"])
@torch.no_grad()
def test_patched_function_may_keep_its_weight(card, monkeypatch, name):
    layers = stack(8) if name == "linear" else (nn.Conv1d(512, 512, 1) for _ in range(8))
    plain, model = plain_and_offloaded(nn.Sequential(*layers), card, "3MiB")
    kept, stock = [], getattr(functional, name)
    monkeypatch.setattr(functional, name, lambda x, w, *rest: kept.append(w) or stock(x, w, *rest))
    model(torch.randn(512, 512, device=card.device))
    assert all(torch.equal(got, layer.weight) for got, layer in zip(kept, plain, strict=True))


# ---- Those who hold a parameter ----


@pytest.mark.parametrize("holder", ["graph", "view", "weak reference"])
@pytest.mark.parametrize("move", ["offload", "restore"])
def test_earlier_optimiser_and_hooks_still_have_the_parameters(card, move, holder):
    def train(model, change):
        optimiser, calls = torch.optim.SGD(model.parameters(), lr=0.1), []
        model[0].weight.register_hook(calls.append)
        held = {
            "graph": lambda: model(x.to(model[0].weight.device)),
            "view": lambda: model[0].weight[:3],
            "weak reference": lambda: weakref.ref(model[0].weight),
        }[holder]()
        change(model)
        model(x.to(model[0].weight.device)).sum().backward()
        optimiser.step()
        assert (held is not None, len(calls)) == (True, 1)
        return [parameter.cpu() for parameter in model.parameters()]

    x, model = torch.randn(4, 512), stack(2)
    plain = copy.deepcopy(model)
    if move == "offload":
        got, expected = train(model, aimdo.offload), train(plain, lambda m: m.to(card.device))
    else:
        got = train(aimdo.offload(model), aimdo.restore)
        expected = train(plain.to(card.device), nn.Module.cpu)
    assert all(map(torch.equal, got, expected))


def test_graph_from_before_offloading_still_gives_its_gradients(card):
    model = stack(3).to(card.device)
    plain, x, calls = copy.deepcopy(model), input_for(model, card), []
    model[0].weight.register_hook(calls.append)
    losses = [each(x).sum() for each in (plain, model)]
    aimdo.offload(model)
    for loss in losses:
        loss.backward()
    assert len(calls) == 1
    assert all(torch.equal(a.weight.grad, b.weight.grad) for a, b in zip(model, plain, strict=True))


def test_restore_is_refused_while_another_thread_runs_the_model(card):
    run, inside, may_go_on = Runner(card, 3), threading.Event(), threading.Event()
    run.model[1].register_forward_pre_hook(lambda *_: [inside.set(), may_go_on.wait(), None][2])
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(run.step)
        try:
            assert inside.wait(30)
            with pytest.raises(aimdo.UsageError, match="another thread"):
                aimdo.restore(run.model)
        finally:
            may_go_on.set()
        step.result()
    assert run.stats.weight_bytes == 3 * MIB


def test_one_models_load_does_not_stop_another(card):
    class Slow(nn.Linear):
        def _apply(self, *args, **kwargs):
            with ThreadPoolExecutor(1) as pool:
                steps.append(pool.submit(run.step).result(timeout=30))
            return super()._apply(*args, **kwargs)

    run, steps = Runner(card, 2), []
    aimdo.offload(Slow(512, 512))
    assert steps == [2 * MIB]


# ---- New weights ----


def by_attribute(model, new):
    for layer, other in zip(model, new, strict=True):
        layer.weight, layer.bias = other.weight, other.bias


def by_type(model, new):
    for layer, other in zip(model, new, strict=True):
        for name, old in layer._parameters.items():
            layer._parameters[name] = type(old)(getattr(other, name).data, requires_grad=True)


def by_layer(model, new):
    for index, layer in enumerate(new):
        model[index] = layer


REPLACEMENTS = {
    "assign": lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
    "attribute": by_attribute,
    "type": by_type,
    "layer": by_layer,
}


@pytest.mark.parametrize("origin", ["cpu", "device", "offloaded"])
@pytest.mark.parametrize("replace", REPLACEMENTS)
@torch.no_grad()
def test_weights_that_take_the_place_of_offloaded_ones_are_taken_in(card, replace, origin):
    run, new = Runner(card, 6), stack(6)
    run.step()
    run.expected = copy.deepcopy(new).to(card.device)(run.x)
    move = {"cpu": nn.Module.cpu, "device": lambda m: m.to(card.device), "offloaded": aimdo.offload}
    REPLACEMENTS[replace](run.model, move[origin](new))
    del new
    aimdo.configure(vram_limit="3MiB")
    assert run.step(3) >= 3 * MIB
    assert (aimdo.stats().weight_bytes, run.stats.kept_names) == (6 * MIB, ())


@torch.no_grad()
def test_assigned_state_dict_on_the_device_stays_the_models_memory(card):
    pair = plain_and_offloaded(stack(2), card)
    state, x = stack(2).to(card.device).state_dict(), input_for(pair[0], card)
    states = [state, copy.deepcopy(state)]
    for model, state in zip(pair, states, strict=True):
        model.load_state_dict(state, assign=True)
        model(x)
        state["0.weight"].mul_(2)
        model[1].weight.mul_(3)
    assert torch.equal(pair[0](x), pair[1](x))
    assert torch.equal(states[0]["1.weight"], states[1]["1.weight"])


def test_new_names_and_passing_tensors_stay_as_they_are(card):
    run, values = Runner(card, 2), torch.eye(512, device=card.device)
    run.model.adapter = nn.Parameter(torch.zeros(512, 512, device=card.device))
    torch.func.functional_call(run.model, {"0.weight": values}, run.x)
    run.step()
    assert (type(values), type(run.model.adapter)) == (torch.Tensor, nn.Parameter)
    assert run.stats.weight_bytes == 2 * MIB


# ---- Deletion ----


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("asked", [True, False], ids=["at_once_in_stats", "by_itself"])
def test_deleted_model_frees_its_memory_without_the_collector(card, asked):
    run = Runner(card, 4)
    run.step()
    layer = weakref.ref(run.model[0])
    del run
    if asked:
        assert (aimdo.stats().weight_bytes, aimdo.stats().vram_bytes) == (0, 0)
    wait_until(lambda: layer() is None and card.context.info().held_bytes == 0)


@pytest.mark.usefixtures("no_collector")
def test_stats_leave_out_a_model_that_is_being_freed_in_the_background(card):
    run, begun = Runner(card, 2), threading.Event()
    run.step()
    vars(run.model)["note"] = note = nn.Identity()
    # Attributes go in order, and its layers only after this one.
    vars(run.model)["_modules"] = vars(run.model).pop("_modules")
    weakref.finalize(note, lambda: (begun.set(), time.sleep(0.2)))
    del run, note
    assert begun.wait(30)
    assert (aimdo.stats().weight_bytes, aimdo.stats().vram_bytes) == (0, 0)


def test_search_for_deleted_models_holds_none_across_a_collection(card):
    """Another thread may collect wherever Python code runs."""
    run, counts = Runner(card, 2), set()
    record = vars(run.model)[records.RECORD]

    def trace(*_):
        counts.add((sys.getrefcount(run.model), sys.getrefcount(record)))
        return trace

    def search():
        sys.settrace(trace)
        orphans.free_orphans()
        sys.settrace(None)

    background.wait_for(search)
    assert len(counts) == 1


@torch.no_grad()
def test_methods_outlive_the_name_of_their_model(card):
    run = Runner(card, 2)
    run.step()
    forward, x, expected = run.model.forward, run.x, run.expected
    del run
    assert aimdo.stats().weight_bytes == 2 * MIB
    assert torch.equal(forward(x), expected)
