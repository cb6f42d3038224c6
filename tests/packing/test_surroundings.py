"""Packing under any of torch's modes, beside other models, and of one weight among many."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import aimdo
from aimdo_core.engine import forms
from aimdo_core.packing import packer
from aimdo_core.packing.packed_source import PackedSource
from support.models import MIB, Runner, stack


def has_bytes(values):
    """Packed data is integers, and a model's own are not."""
    return any(isinstance(each, torch.Tensor) and each.dtype == torch.int32 for each in values)


class WaryOfFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert not has_bytes(args)
        return func(*args, **kwargs or {})


class WaryOfOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not has_bytes(args)
        return func(*args, **kwargs or {})


MODES = {
    "inference": lambda card: torch.inference_mode(),
    "autocast": lambda card: torch.autocast(card.device.type, torch.bfloat16),
    "meta by default": lambda card: torch.device("meta"),
    "function mode": lambda card: WaryOfFunctions(),
    "dispatch mode": lambda card: WaryOfOperators(),
}


class Compressed:
    """6 MiB of weights, which fit until there is a limit."""

    def __init__(self, card):
        self.model = stack(12).bfloat16()
        self.plain = copy.deepcopy(self.model).to(card.device)
        self.x = torch.randn(4, 512, device=card.device).bfloat16()
        aimdo.offload(self.model, compress=True)

    def step(self, mode=contextlib.nullcontext):
        with torch.no_grad(), mode():
            got, expected = self.model(self.x), self.plain(self.x)
        assert torch.equal(got, expected)
        return aimdo.stats(self.model)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(forms.Patience, "has_run_out", lambda *arguments: True)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("name", MODES)
def test_form_changes_under_any_mode_and_outlives_it(card, name):
    def mode():
        return MODES[name](card)

    def work():
        aimdo.configure(vram_limit="4MiB")
        assert run.step(mode).saved_bytes > 0
        run.step()
        aimdo.configure(vram_limit=None)
        assert [run.step(mode).saved_bytes for _ in range(4)][-1] == 0

    run = Compressed(card)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    with torch.no_grad():
        for each in (run.model, run.plain):
            each[0].weight.mul_(2)
    run.step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_packing_stays_out_of_a_trace(card):
    def pack_and_double(x):
        run.model[0].weight._weight.model.packing.before_pass()
        return 2 * x

    run = Compressed(card)
    aimdo.configure(vram_limit="4MiB")
    traced = torch.jit.trace(pack_and_double, run.x, check_trace=False)
    assert len(list(traced.graph.nodes())) == 2
    assert run.step().saved_bytes > 0
    aimdo.restore(run.model)  # some versions of torch never free a traced function


def test_caller_that_holds_the_models_lock_packs_at_a_call_but_not_inside_a_lease(card):
    run, other = Compressed(card), Compressed(card)
    aimdo.configure(vram_limit="4MiB")
    weight = run.model[0].weight._weight
    with weight.model.lock:
        weight.model.next_pass()
    assert not weight.packed
    with other.model[0].weight._weight.model.lock:
        assert other.step().saved_bytes > 0


def test_model_may_be_packed_inside_a_transform(card):
    run = Compressed(card)
    aimdo.configure(vram_limit="4MiB")
    gradients = [torch.func.grad(lambda x, m=m: m(x).sum())(run.x) for m in (run.model, run.plain)]
    assert torch.equal(*gradients)
    assert run.step().saved_bytes > 0


@pytest.mark.parametrize(("owner", "name"), [(packer, "_download"), (PackedSource, "raw")])
def test_change_of_form_stops_no_other_pass_and_no_setting(card, monkeypatch, owner, name):
    busy, may_finish, original = threading.Event(), threading.Event(), getattr(owner, name)

    def slowly(*arguments):
        busy.set()
        may_finish.wait()
        return original(*arguments)

    def change_form():
        run.step()
        run.model[0].weight._weight.model.packing.make_addressable()

    def go_on():
        other.step()
        aimdo.configure(headroom=None)
        aimdo.stats()

    run, other = Compressed(card), Runner(card, 2)
    aimdo.configure(vram_limit="4MiB")
    monkeypatch.setattr(owner, name, slowly)
    with ThreadPoolExecutor(2) as pool:
        try:
            changing = pool.submit(change_form)
            assert busy.wait(60)
            pool.submit(go_on).result(20)
        finally:
            may_finish.set()
    changing.result()
    run.step()


@pytest.mark.usefixtures("impatient")
def test_weight_changes_form_by_itself(card):
    run = Compressed(card)
    aimdo.configure(vram_limit="4MiB")
    run.step()
    engine = run.model[0].weight._weight.model
    placement = engine.placement
    weight = next(w for w in (m.weight._weight for m in run.model) if w.segment.offset >= 3 * MIB)
    weight.load()
    assert not weight.packed
    for _ in range(3):
        run.step()
    assert weight.packed
    assert engine.placement is placement
