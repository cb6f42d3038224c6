"""The default: when a model is packed unasked, how much of it, and when that is undone.

Passes are given the times that a machine of known speeds would take, so no test depends on a clock.
"""

import copy
import itertools

import pytest
import torch

import aimdo
from aimdo_core.compiler.graph_trees import graphify
from aimdo_core.engine import forms, packing_trials, repacker
from aimdo_core.engine.placement import Placement
from aimdo_core.experts import sending
from aimdo_core.modules.inventory import weights_of
from aimdo_core.packing import format, unpacking
from aimdo_core.packing.packed_source import PackedSource
from support.graphs import Manager, capturing
from support.mixtures import Mixture, routed, short_of_room, uploaded_by
from support.models import MIB, save, stack

pytestmark = pytest.mark.no_fake_driver  # no vendor changes a decision

ALL = pytest.approx(11.3 / 16, abs=0.01)


class Machine:
    """It packs 4 MiB in a pause, and 16 MiB in three seconds with the set-up."""

    bus_bytes_per_second = 80 * MIB
    compute_seconds = 0.01
    seconds_per_saved_mib = 0.0  # for unpacking
    seconds_behind = 0.0  # the host, as a pass ends

    def time(self, placement, timed):
        computing = self.compute_seconds + self.seconds_per_saved_mib * placement.saved_bytes / MIB
        seconds = max(computing, timed.uploaded_bytes / self.bus_bytes_per_second)
        if timed.duration_ns:
            timed.duration_ns, timed.stall_ns = int(1e9 * seconds), int(1e9 * (seconds - computing))
        return timed


@pytest.fixture
def machine(card, monkeypatch):
    machine, last_pass = Machine(), Placement.last_pass

    def timed(placement):
        if not card.context.is_capturing():
            card.context.wait()
        return machine.time(placement, last_pass(placement))

    monkeypatch.setattr(Placement, "last_pass", timed)
    monkeypatch.setattr(packing_trials, "BYTES_PER_SECOND", 8 * MIB)
    monkeypatch.setattr(packing_trials, "RAW_BYTES_PER_SECOND", 8 * MIB)
    monkeypatch.setattr(packing_trials, "perf_counter", itertools.count(0, 0.001).__next__)
    monkeypatch.setattr(sending, "bus_bytes_per_second", lambda _: machine.bus_bytes_per_second)
    behind = lambda *_: (machine.seconds_behind, machine.compute_seconds)  # noqa: E731
    monkeypatch.setattr(sending, "seconds_behind", behind)
    return machine


class Run:
    """16 MiB of bfloat16 weights, each of whose passes is checked."""

    def __init__(self, card, limit="8MiB", model=None, **options):
        self.model = stack(32).bfloat16().requires_grad_(False) if model is None else model
        self.plain = copy.deepcopy(self.model).to(card.device)
        self.x = torch.randn(4, 512, device=card.device).bfloat16()
        aimdo.configure(vram_limit=limit)
        if "checkpoint" in options:
            self.model.to("meta")
        aimdo.offload(self.model, **options)

    @property
    def share(self):
        return share_of(self.model)

    def step(self, count=1):
        for _ in range(count):
            before = aimdo.stats(self.model).uploaded_bytes
            assert torch.equal(self.model(self.x), self.plain(self.x))
        return aimdo.stats(self.model).uploaded_bytes - before

    def shares(self, count):
        return [(self.step(), self.share)[1] for _ in range(count)]

    def settle(self):
        self.step(2)
        for _ in range(300):
            if not model_of(self.model).packing.is_deciding():
                return self.step(3)
            self.step()
        pytest.fail("it never decided")


def model_of(module):
    return next(iter(weights_of([module]))).model


def share_of(module):
    figures = aimdo.stats(module)
    return 1 - figures.saved_bytes / figures.weight_bytes


def test_it_starts_once_waiting_has_cost_as_much_and_goes_on_by_steps(card, machine):
    run = Run(card)
    waited = run.step(3) / machine.bus_bytes_per_second - machine.compute_seconds
    shares = [1] * 3 + run.shares(50)
    assert 3 < waited * shares.count(1) < 3 + 6 * waited
    steps = [before - after for before, after in itertools.pairwise(shares) if after != before]
    assert len(steps) == 4
    assert max(steps) < 0.08
    assert shares[-1] == ALL


def test_it_ends_with_as_little_streaming_as_if_it_had_been_asked(card, machine):
    asked = Run(card, compress=True)
    streamed = asked.step(5)
    aimdo.restore(asked.model)
    assert Run(card).settle() == pytest.approx(streamed, rel=0.1)


@pytest.mark.parametrize("rate", [80 * MIB, MIB // 8])
def test_short_job_is_never_packed_however_slow(card, machine, rate):
    machine.bus_bytes_per_second = rate
    assert Run(card).shares(8) == [1] * 8


@pytest.mark.parametrize(
    ("limit", "compute_seconds", "compress"),
    [("24MiB", 0.01, None), ("8MiB", 0.2, None), ("8MiB", 0.01, False)],
    ids=["fits", "limited_by_compute", "forbidden"],
)
def test_it_is_left_as_it_is(card, machine, limit, compute_seconds, compress):
    machine.compute_seconds = compute_seconds
    run = Run(card, limit, compress=compress)
    aimdo.offload(run.model)  # which keeps the choice
    assert set(run.shares(60)) == {1}


def test_only_enough_is_packed_to_end_the_waiting_and_the_rest_stays_resident(card, machine):
    run = Run(card, "12MiB")
    machine.bus_bytes_per_second = run.step(3) / 1.25
    machine.compute_seconds = 1
    before = model_of(run.model).dense.resident_segments()
    homes = {each: each.offset for each in before}
    streamed = run.settle()
    assert streamed / machine.bus_bytes_per_second < machine.compute_seconds
    assert 0.85 < run.share < 0.95
    assert sum(each.offset == homes[each] for each in before) > 0.8 * len(before)


def test_packing_that_gains_nothing_is_undone_and_waits_longer_next_time(card, machine):
    machine.seconds_per_saved_mib = 0.05
    run = Run(card)
    raw = run.step(3)
    spells = [len(list(s)) for _, s in itertools.groupby(each < 1 for each in run.shares(200))]
    assert len(spells) >= 4
    assert spells[2] > 3 * spells[0]
    machine.bus_bytes_per_second = 1e12
    assert (run.settle(), run.share) == (pytest.approx(raw, rel=0.1), 1)


def test_trial_during_which_the_room_shrinks_is_not_held_against_packing(card, machine):
    run = Run(card, "10MiB")
    while run.share > 0.75:
        run.step()
    aimdo.configure(vram_limit="3MiB")
    assert run.shares(30)[-1] == ALL


def test_model_that_would_fit_again_is_unpacked_by_steps(card, machine, monkeypatch):
    monkeypatch.setattr(forms, "PATIENCE_SECONDS_PER_BYTE", 0)
    run = Run(card)
    run.settle()
    aimdo.configure(vram_limit="24MiB")
    assert len(set(run.shares(20))) == 5
    assert (run.step(), run.share) == (0, 1)


def test_weights_in_a_file_are_packed_only_within_ram_limit(card, machine, tmp_path, caplog):
    model = stack(32).bfloat16().requires_grad_(False)
    aimdo.configure(ram_limit="6MiB")
    run = Run(card, model=model, checkpoint=save(model.state_dict(), tmp_path / "model"))
    for _ in range(60):
        run.step()
        assert aimdo.stats().ram_bytes <= 6 * MIB
    assert 0.8 < run.share < 0.95
    assert "too little RAM" not in caplog.text


@pytest.mark.parametrize(
    "use", [lambda w: w.add_(0).numel(), lambda w: w.data_ptr()], ids=["add", "ptr"]
)
def test_model_whose_weights_keep_being_written_or_pointed_to_is_not_packed(card, machine, use):
    run = Run(card)
    for _ in range(5):
        assert set(run.shares(15)) == {1}
        with run.model[3].register_forward_pre_hook(lambda layer, _: use(layer.weight) and None):
            run.step()


def test_weights_whose_ram_a_state_dict_keeps_are_not_packed_beside_it(card, machine):
    run = Run(card)
    state = run.model.state_dict()
    assert set(run.shares(45)) == {1}
    del state
    assert run.shares(60)[-1] == ALL


def test_edit_in_the_midst_of_packing_is_kept(card, machine):
    run = Run(card)
    while run.share == 1:
        run.step()
    for model in (run.model, run.plain):
        for layer in model:
            layer.weight[0].neg_()
    run.settle()
    assert run.share == ALL


def test_choice_may_be_changed_and_outlasts_a_visit_to_the_cpu(card, machine):
    run = Run(card, compress=True)
    aimdo.offload(run.model, compress=False)
    assert run.share == 1
    run.model.cpu()
    assert model_of(aimdo.offload(run.model, compress=None)).packing.compress is None
    aimdo.offload(run.model, compress=False)
    if card.device.type != "cpu":
        run.model.cpu().to(card.device)
    assert set(run.shares(50)) == {1}


def test_kernel_that_cannot_run_is_said_once_and_only_when_it_would_pay(
    card, machine, monkeypatch, caplog
):
    def broken(*args):
        raise ImportError("no module named triton")

    monkeypatch.setattr(unpacking.Packed, "unpacked_on", broken)
    monkeypatch.setattr(repacker, "unpacker_for", unpacking.unpacker_for.__wrapped__)
    run = Run(card)
    run.step(10)
    assert "Triton" not in caplog.text
    run.settle()
    assert (run.share, caplog.text.count("packing needs a Triton kernel")) == (1, 1)


def test_packed_model_that_streams_nothing_reads_its_weights_on_tickets(card, machine, monkeypatch):
    run = Run(card, "13MiB")
    assert run.settle() == 0
    run.step(3)
    leased = []
    with monkeypatch.context() as patch:
        patch.setattr(type(next(iter(weights_of([run.model])))), "try_lease", leased.append)
        run.step()
    assert (leased, run.share < 0.85) == ([], True)
    aimdo.configure(vram_limit="6MiB")
    assert run.step() > 0


# ---- Mixtures ----


def decode(pair, card, count):
    """Every token has other experts."""
    tokens = ([(4 * at + each) % 16 for each in range(4)] for at in range(count))
    return uploaded_by(pair, card, tokens) / count


@pytest.mark.parametrize("host_is_the_limit", [False, True])
def test_experts_are_packed_only_if_their_misses_set_the_pace(card, machine, host_is_the_limit):
    pair = short_of_room(Mixture(card), card)
    decode(pair, card, 8)
    raw = decode(pair, card, 8)
    machine.bus_bytes_per_second = raw / 0.5
    machine.compute_seconds, machine.seconds_behind = 0.6, 0.01 if host_is_the_limit else 0.5
    for _ in range(15 * card.unit // MIB):
        decode(pair, card, 4)
        machine.compute_seconds *= 1 if share_of(pair[1]) == 1 else 0.99
        assert routed(pair[1]) == 6
    ratio = decode(pair, card, 8) / raw
    assert ratio > 0.9 if host_is_the_limit else ratio < 0.7
    dense = (each.source for each in model_of(pair[1]).segments if not each.cached)
    assert not any(isinstance(each, PackedSource) for each in dense)


# ---- Graphs ----


@pytest.fixture
def is_right(card, monkeypatch):
    """The simulator's graphs move weights but compute nothing, so only a GPU shows their bits."""
    if card.device.type != "cpu":
        return lambda run, output: torch.equal(output, run.plain(run.x))
    unpack, is_capturing = format.unpack, card.context.is_capturing
    monkeypatch.setattr(format, "unpack", lambda *args: is_capturing() or unpack(*args))
    return lambda run, output: output.shape == run.x.shape


@pytest.mark.parametrize("compute_seconds", [0.01, 0.2])
def test_capture_by_hand_packs_first_if_its_replays_would_wait(
    card, machine, is_right, compute_seconds
):
    machine.compute_seconds = compute_seconds
    run = Run(card)
    run.step(3)
    with capturing(card) as graph:
        output = run.model(run.x)
    share = run.share
    assert share == (ALL if compute_seconds < 0.1 else 1)
    machine.compute_seconds = 0.01
    for _ in range(60):
        graph.replay()
    assert is_right(run, output)
    assert run.share == share


def test_compilers_graph_is_captured_again_once_packing_has_settled(
    card, machine, is_right, caplog
):
    run, manager = Run(card), Manager(card)
    call = graphify(manager, lambda inputs: [run.model(run.x)])
    shares = []
    for _ in range(70):
        assert is_right(run, call([each.weight for each in run.model])[0])
        shares.append(run.share)
    assert (shares[10], shares[-1], len(manager.graphs)) == (1, ALL, 2)
    assert "without their CUDA graph" not in caplog.text
    aimdo.restore(run.model)


@pytest.mark.gpu
@pytest.mark.graph_trees
def test_real_compiler_captures_again(card, machine, caplog, untimed_kernels):
    run = Run(card)
    compiled, plain = (torch.compile(m, mode="reduce-overhead") for m in (run.model, run.plain))
    expected = plain(run.x).clone()
    for _ in range(80):
        assert torch.equal(compiled(run.x), expected)
    assert (run.share, len(model_of(run.model).placer.graphs)) == (ALL, 1)
    assert "without their CUDA graph" not in caplog.text
    aimdo.restore(run.model)
    torch.compiler.reset()
