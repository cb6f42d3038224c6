"""Spilling beside the rest of a program: threads, signals, forks, debuggers and compilers."""

import copy
import io
import itertools
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.base import background, patching
from aimdo_core.spilling import spiller, tracking
from aimdo_core.spilling.operation import Operation
from aimdo_core.torch_compat.storage_layout import address_of
from support.interrupts import interrupt_at, torchs_modes
from support.models import run_python
from support.spilling import Skips, agree, in_ram, moved_bytes, on_small_card, random_input

pytestmark = [pytest.mark.spills, pytest.mark.usefixtures("no_gradients")]


@pytest.mark.parametrize("was_short", [False, True])
def test_ctrl_c_at_any_point_leaves_tensors_whole_and_the_thread_as_it_was(card, was_short):
    x, model, kept, wanted = random_input(card, 1), Skips(5), [], []

    def run(model, into=kept):
        return model(x, each=lambda made: into.append(made[-1]))

    def state():
        card.give_back()
        torch.ones(1)  # which brings tensors back, and lets the thread go
        return torchs_modes(), card.context.current_stream(), list(spiller._thread.passes)

    before = state()
    expected = on_small_card(card, model, lambda model: run(model, wanted), 4)
    free_bytes, record = card.free_bytes(), model.layers[0].weight._weight.model.spilled
    for count in itertools.count(0, int(os.getenv("INTERRUPT_STRIDE", "499"))):
        record.was_short = was_short
        try:
            with interrupt_at(count):
                run(model)
            break
        except KeyboardInterrupt:
            assert not card.library.aimdo_thread_runs_a_model(), count
        assert state() == before, count
        assert not any(in_ram(card, each) for each in kept), count
        assert all(map(torch.equal, kept, wanted)), count
        kept.clear()
        assert aimdo.stats().spilled_bytes == 0, count
        card.leave_free(free_bytes - aimdo.stats().vram_bytes + card.context.plan.ring_bytes)
        assert torch.equal(model(x), expected), count
    assert count > 2000
    assert aimdo.stats(model).verdict == "spill"


def test_nested_models_spill(card):
    x, inner, results = random_input(card), Skips(6), []
    plain = copy.deepcopy(inner).to(card.device)
    called = [plain, aimdo.offload(inner), inner]
    agree(card, x, Skips(6, lambda kept: results.append(called.pop(0)(kept[2]).sum().item())))
    assert results == results[:1] * 3
    assert aimdo.stats(inner).verdict == "spill"


def test_two_threads_each_run_a_model_while_a_third_asks_for_figures(card, monkeypatch):
    x, models = random_input(card), [Skips(), Skips()]
    expected = [copy.deepcopy(each).to(card.device)(x) for each in models]
    aimdo.offload(models[1])
    on_small_card(card, models[0], lambda model: None, 14)
    monkeypatch.setattr(spiller, "LINGER_SECONDS", 0)

    @torch.no_grad()
    def run(model, wanted):
        return [torch.equal(model(x), wanted) for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run, *pair) for pair in zip(models, expected, strict=True)]
        while not all(each.done() for each in runs):
            aimdo.stats()
            background.wait_for(card.context.spilling._poll)
            threading.Event().wait(0.005)
    assert [each.result() for each in runs] == [[True, True]] * 2
    models[0](x[:1])  # one thread may have been reading a tensor as the other's last call ended
    assert aimdo.stats().spilled_bytes == 0


@pytest.mark.timeout(60)
def test_signal_handler_may_ask_for_figures_as_spilling_rests(card, monkeypatch):
    plan = Operation.plan

    def interrupted(operation):
        background.after_collection(nn.Identity(), card.context.spilling.rest)
        aimdo.stats()
        plan(operation)

    monkeypatch.setattr(Operation, "plan", interrupted)
    agree(card, random_input(card), Skips(8))


def test_ram_goes_back_after_a_tensor_that_no_operator_has_seen(card, monkeypatch):
    x, held = random_input(card), []
    model = Skips(1, lambda kept: held.append(torch.empty(9 * card.unit, device=card.device)))
    on_small_card(card, model, lambda model: None, 14)
    for _ in range(2):  # with expandable segments, the first gets pieces that torch owns
        held.clear()
        model(x)
    assert in_ram(card, held[0])
    monkeypatch.setattr(spiller, "LINGER_SECONDS", 0)
    card.context.spilling._poll()
    held.clear()
    aimdo.stats()
    card.context.spilling._poll()
    assert not card.context.spilling.figures().locked_bytes


def test_copies_of_a_spilled_tensor_are_whole(card):
    def saved(tensor):
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def visit(kept):
        copiers = (copy.deepcopy, copy.copy, saved, lambda x: pickle.loads(pickle.dumps(x)))
        for at, copier in enumerate(copiers * 3):
            copied.update([at % len(copiers)] * in_ram(card, kept[at]))
            kept[at] = copier(kept[at][:])

    copied = set()
    agree(card, random_input(card), Skips(visit=visit))
    assert len(copied) == 4


@pytest.mark.parametrize("name", [name for name in dir(torch.Tensor) if name.endswith("data_ptr")])
def test_tensor_stays_at_the_address_that_it_gave(card, name):
    def each(kept):
        addresses[:] = addresses if kept[1:] else [getattr(kept[0], name)()]
        address = address_of(kept[0].untyped_storage())
        assert address == addresses[0]

    addresses = []
    agree(card, random_input(card), Skips(), each=each)


def test_address_that_another_thread_takes_as_a_move_begins_is_valid(card, monkeypatch):
    def racing(*arguments):
        if not takers and held:
            takers.append(pool.submit(lambda: [each.data_ptr() for each in held]))
            wait(takers, timeout=0.2)
        return move(*arguments)

    x, model, held, takers, move = random_input(card), Skips(), [], [], card.library.move
    on_small_card(card, model, lambda model: None, 14)
    monkeypatch.setattr(card.library, "move", racing)
    with ThreadPoolExecutor(1) as pool:
        model(x, each=lambda kept: takers or held.append(kept[-1]))
    assert takers[0].result() == [each.data_ptr() for each in held]


@pytest.mark.filterwarnings("ignore")
def test_code_that_takes_addresses_compiles_as_it_did(card):
    def function(x):
        y = x.sin()
        y = y + (y.data_ptr() % 4 == 0)
        y = y.cos() + (torch.Tensor.data_ptr(y) == x.data_ptr())
        return y.tan() * (y.untyped_storage().data_ptr() != 0)

    def compiled():
        graphs = []
        result = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
        torch.compiler.reset()
        return result.tolist(), [[str(node.target) for node in g.graph.nodes] for g in graphs]

    x = torch.randn(4, device=card.device)
    aimdo.offload(nn.Linear(4, 4))
    patched = compiled()
    try:
        patching.remove(tracking.PATCHES)
        assert compiled() == patched
    finally:
        patching.install(tracking.PATCHES)


class UsesLocals(nn.Module):
    def __init__(self):
        super().__init__()
        self.skips = Skips()

    def forward(self, x):
        for name, value in locals().items():
            if name == "x":
                x = self.skips(value)
        return self.executing(x)

    def executing(self, x):
        exec("factor = 3")
        return self.skips(x) * eval("vars().get('factor', 1)")


def test_locals_are_left_as_they_were(card):
    agree(card, random_input(card), UsesLocals())


@pytest.mark.parametrize("install", [sys.settrace, sys.setprofile])
def test_debugger_may_run_a_model_where_it_has_stopped(card, install):
    x, model, results = random_input(card), Skips(), []
    expected = on_small_card(card, model, lambda model: model(x), 14)

    def stopped(number):
        return number

    def debugger(frame, event, argument):
        if frame.f_code is stopped.__code__ and event in ("call", "line"):
            results.append(torch.equal(model(x), expected))
            if event == "line":
                frame.f_locals["number"] = 2
                model(x)
        return debugger if frame.f_code is stopped.__code__ else None

    install(debugger)
    try:
        number = stopped(1)
    finally:
        install(None)
    assert (number, all(results)) == (2 if install is sys.settrace else 1, True)
    assert moved_bytes(card)


FORKING = """if True:
    import os, sys, torch, aimdo
    from aimdo_core.spilling import interception
    from support import cards, spilling
    card, kept = cards.open_card(), []
    x, model = spilling.random_input(card), spilling.Skips(visit=kept.extend)
    spilling.on_small_card(card, model, lambda model: None, 14)
    with torch.no_grad():
        model(x)
    sums = [each.sum().item() for each in kept]
    assert aimdo.stats().spilled_bytes and interception.is_on()
    if not os.fork():
        torch.set_num_threads(1)
        is_right = not interception.is_on() and torch.ones(1 << 20).add(1).sum() == 2 << 20
        os._exit(7 if is_right else 1)
    print(os.waitstatus_to_exitcode(os.wait()[1]), sums == [each.sum().item() for each in kept])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows cannot fork")
def test_fork_and_exit_while_tensors_are_in_ram():
    result = run_python("-W", "ignore", "-c", FORKING)
    assert (result.returncode, result.stdout, result.stderr) == (0, "7 True\n", "")
