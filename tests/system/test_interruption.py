"""Ctrl-C, exceptions, exhaustion, dying threads and forks leave nothing behind."""

import contextlib
import gc
import itertools
import os
import sys
import threading
from collections import deque

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.base import background
from aimdo_core.device.device import lock
from aimdo_core.memory.huge_pages import bytes_in_huge_pages
from aimdo_core.packing.packer import pack_all
from aimdo_core.packing.unpacking import unpacker_for
from aimdo_core.sources.ram import Ram
from aimdo_core.weights.materialising import this_thread
from aimdo_core.weights.pointers import lasting_address
from support.interrupts import interrupt_at, torchs_modes
from support.mixtures import Mixture, inputs, routed, uploaded_by
from support.models import MIB, Runner, plain_and_offloaded, run_python, stack

LINUX = [(name, "linux") for name in ("sim", "cuda", "rocm")]


class EveryRoute(nn.Module):
    """Reads weights by a lookup, the short cut, dispatch and a raw pointer."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1024, 256)
        self.layers = stack(3, MIB // 4)
        self.wide = nn.Parameter(torch.randn(256, 4096))

    def forward(self, indices):
        x = self.layers(self.table(indices)) @ self.wide
        assert self.layers[0].weight.data_ptr()
        return x


@pytest.fixture
def visible_native_calls(card, monkeypatch):
    """A profiler does not see ctypes calls, after which an interrupt is most likely of all."""

    def visible(function):
        def native_call(*arguments):
            return function(*arguments)

        return native_call

    for name, function in list(vars(card.library).items()):
        if name.startswith("aimdo_"):
            monkeypatch.setattr(card.library, name, visible(function))
    monkeypatch.setattr(card.library, "acquire", list(map(visible, card.library.acquire)))


@pytest.mark.usefixtures("visible_native_calls")
@pytest.mark.parametrize("moment", ["first pass", "steady pass", "after a new limit"])
@torch.no_grad()
@pytest.mark.slow
def test_ctrl_c_at_any_point_leaves_no_pin_and_the_next_pass_is_right(card, moment):
    plain, model = plain_and_offloaded(EveryRoute(), card, "6MiB")
    indices = torch.arange(4, device=card.device)
    expected, engine = plain(indices), model.wide._weight.model
    for count in itertools.count():
        if moment == "first pass":
            engine.placer.unplace()
        elif moment == "after a new limit":
            aimdo.configure(vram_limit="4MiB")
            aimdo.configure(vram_limit="6MiB")
        try:
            with interrupt_at(count):
                model(indices)
            break
        except KeyboardInterrupt:
            assert card.context.transfers().lease_count == 0, count
            assert not engine.calls, count
            assert torch.is_autocast_cache_enabled()
        assert torch.equal(model(indices), expected), count
    assert count > 100
    aimdo.configure(vram_limit=None, headroom=card.context.total_bytes)
    assert aimdo.stats(model).vram_bytes == 0


@pytest.mark.no_fake_driver
@pytest.mark.usefixtures("visible_native_calls")
@pytest.mark.parametrize("moment", ["routing", "locking", "decoding", "prompt"])
@torch.no_grad()
@pytest.mark.slow
def test_ctrl_c_at_any_point_of_a_mixtures_pass(card, moment):
    """Each run goes further into it than the last by a stride, which a variable can shorten."""
    plain, model = pair = plain_and_offloaded(
        Mixture(card, layers=2, experts=4), card, 4 * card.unit
    )
    engine, modes = model.layers[0].up._weight.model, torchs_modes()
    for count in itertools.count(0, int(os.getenv("INTERRUPT_STRIDE", "37"))):
        for segment in engine.segments.in_order() if moment in ("routing", "locking") else ():
            with lock:
                engine.experts.remove(segment)
        uploaded_by(pair, card, [[0]] * (moment != "routing"))
        chosen = [0, 1, 2, 3] * 17 if moment == "prompt" else [count % 4, count % 3]
        given = inputs(model, card, chosen)
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(count):
            model(*given)
            break
        assert torchs_modes() == modes, count
        cache = engine.experts.pool
        assert not (cache and any(page & 2 for page in cache.vbar.list_pages())), count
        assert torch.equal(model(*given), plain(*given)), count
        assert routed(model) == 4, count
    assert count > 200


@pytest.mark.usefixtures("visible_native_calls")
@torch.no_grad()
def test_ctrl_c_outside_a_call_leaves_no_pin(card):
    plain, model = plain_and_offloaded(stack(2), card, "2MiB")
    x = torch.randn(512, device=card.device)
    expected = plain[1].weight @ plain[0](x)
    for count in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(count):
            assert torch.equal(model[1].weight @ model[0](x), expected)
            break
        assert card.context.transfers().lease_count == 0, count
    assert count > 20


@pytest.mark.allocates
def test_exhaustion_inside_a_pass_is_torchs_error_and_leaves_no_pin(card):
    aimdo.configure(spill=False)
    run = Runner(card, 16)
    run.step()

    def take_everything(*arguments):
        with card.tensor(card.context.total_bytes - 8 * card.unit):
            pass

    card.take(16 * card.unit)
    hook = run.model[8].register_forward_pre_hook(take_everything)
    with pytest.raises(torch.OutOfMemoryError):
        run.step()
    assert (card.context.transfers().lease_count, aimdo.stats().vram_bytes) == (0, 0)
    hook.remove()
    run.step(3)


def each_interruption(action, stride=1):
    """Yields after each, with the error's frames still alive, as a notebook has them."""
    modes = torchs_modes()
    for count in itertools.count(0, int(os.getenv("INTERRUPT_STRIDE", stride))):
        try:
            with interrupt_at(count):
                action()
            break
        except KeyboardInterrupt:
            assert torchs_modes() == modes, count
            yield count
        assert torchs_modes() == modes, count
    assert count > 20


def on_another_thread(action):
    """Which a lock that this one still held would stop."""
    results = []
    (thread := threading.Thread(target=lambda: results.append(action()), daemon=True)).start()
    thread.join(60)
    return results[0]


class WithBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack(2, MIB // 4)
        self.register_buffer("mix", torch.randn(256, 256) / 16)

    def forward(self, x):
        return self.layers(x @ self.mix)


ACTIONS = {
    "a pass with gradients": lambda model, x: model(x),
    "a write": lambda model, x: model.layers[0].weight.data.clamp_(-9, 9),
    "a state dict": lambda model, x: model.state_dict()["mix"].clamp_(-9, 9),
    "an assignment": lambda model, x: setattr((w := model.layers[0].weight), "data", w.clone()),
    "a restore and an offload": lambda model, x: aimdo.offload(aimdo.restore(model)),
}


@pytest.mark.no_fake_driver
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.slow
def test_ctrl_c_at_any_point_leaves_torchs_modes_and_every_weight(weight_form, card, action):
    plain, model = plain_and_offloaded(WithBuffer(), card, "2MiB")
    x = torch.randn(2, 256, device=card.device)

    def is_right():
        model.layers[0].weight.data.clamp_(-9, 9)
        return torch.equal(aimdo.offload(model)(x), plain(x))

    for count in each_interruption(
        lambda: ACTIONS[action](model, x), stride=11 if "offload" not in action else 43
    ):
        assert not this_thread.layers, count
        assert on_another_thread(is_right), count


@pytest.mark.sim
@pytest.mark.no_fake_driver
def test_ctrl_c_at_any_point_of_packing_leaves_nothing_page_locked(card):
    source = Ram(torch.randn(1 << 16).bfloat16().view(torch.uint8))
    unpack, packed = unpacker_for(card.context), []
    for count in each_interruption(
        lambda: pack_all(deque([(source, 1)]), source.size, card.context, unpack, packed.append)
    ):
        assert card.info().locked_host_bytes == 0, count
    assert packed[-1].stored_bytes < source.size


@pytest.mark.no_fake_driver
@pytest.mark.slow
def test_ctrl_c_at_any_point_of_a_load_leaves_nothing_patched(card, tmp_path):
    def load():
        model = stack(2, MIB // 4).to("meta")
        model.load_state_dict(torch.load(tmp_path / "model.pt"), assign=True)
        return model

    def patched():
        hooks = torch.nn.modules.module._global_buffer_registration_hooks
        return torch.load, dict(vars(torch.UntypedStorage)), dict(os.environ), len(hooks)

    torch.save(stack(2, MIB // 4).state_dict(), tmp_path / "model.pt")
    before = patched()
    for count in each_interruption(lambda: aimdo.load(load), stride=19):
        assert patched() == before, count
        assert on_another_thread(lambda: aimdo.stats(aimdo.load(load)).weight_bytes) == MIB // 2


def test_finalisers_run_no_python_for_ctrl_c_to_cut_short(card):
    class Owner:
        pass

    owners, done, seen = [Owner()], [], []
    background.after_collection(owners[0], lambda: done.append("task"))
    owners.append(bytes_in_huge_pages(card.library, 2 * MIB))
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
    owners.clear()
    sys.setprofile(None)
    background.catch_up()
    assert (seen, done) == ([], ["task"])


def test_thread_that_ends_takes_its_raw_pointers_with_it(card):
    run = Runner(card)
    weight = run.model[0].weight._weight
    thread = threading.Thread(target=lasting_address, args=[weight])
    thread.start()
    thread.join()
    aimdo.stats()
    assert card.context.transfers().leases_granted
    assert card.context.transfers().lease_count == 0


def test_finalisers_may_run_on_any_thread_and_inside_any_lock(card):
    aimdo.configure(vram_limit="8MiB")
    run, doomed = Runner(card), [Runner(card, 4) for _ in range(6)]
    for each in doomed:
        each.step()
    del each

    def collect_inside_our_code(frame, event, argument):
        if doomed and frame.f_code.co_name in ("_begin_pass", "try_lease", "_end_pass"):
            doomed.pop()
            gc.collect()
            aimdo.stats()  # as a signal handler might

    def work():
        sys.setprofile(collect_inside_our_code)
        run.step(2)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert (doomed, aimdo.stats().weight_bytes) == ([], 16 * MIB)
    run.step()


FORKING = """if True:
    import os, sys, threading, torch, aimdo
    from support import cards, models
    aimdo.configure(vram_limit="8MiB")
    run = models.Runner(cards.open_card())
    run.step(3)

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            for use in (lambda: run.model(run.x), lambda: run.model[0](run.x), aimdo.stats):
                try:
                    with torch.no_grad():
                        use()
                except aimdo.AimdoError as error:
                    assert "spawn" in str(error)
                else:
                    sys.exit("it ran")
            return index

    busy = threading.Thread(target=run.step, args=[60])
    busy.start()
    for epoch in range(3):
        loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
        assert [int(each) for each in loader] == [0, 1, 2, 3]
    busy.join()
    run.step()
"""


@pytest.mark.sim(machines=LINUX)
def test_forked_loader_is_silent_and_its_workers_are_told_not_to_use_the_gpu():
    result = run_python("-W", "ignore::DeprecationWarning", "-c", FORKING)
    assert (result.returncode, result.stderr) == (0, "")


def test_exit_while_a_daemon_thread_holds_a_lease_is_silent():
    script = """if True:
        import threading, aimdo
        from support import cards, models
        aimdo.configure(vram_limit="8MiB")
        run = models.Runner(cards.open_card())
        run.step(3)
        inside = threading.Event()

        def stay(layer, inputs):
            layer.weight.data_ptr()
            inside.set()
            threading.Event().wait()

        run.model[9].register_forward_pre_hook(stay)
        threading.Thread(target=run.step, daemon=True).start()
        inside.wait()
    """
    result = run_python("-W", "ignore:Attempting to run cuBLAS", "-c", script)
    assert (result.returncode, result.stderr) == (0, "")
