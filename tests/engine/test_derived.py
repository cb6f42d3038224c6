"""Weights that the device computes from their file always have the plain model's bits."""

import copy
import threading

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.engine import deriving_policy, forms
from aimdo_core.sources import casts
from aimdo_core.sources.derived import KeptResult
from support.graphs import Reader, capturing
from support.mixtures import HAS_GROUPS, Mixture, by_groups, by_index, by_loop, uploaded_by
from support.models import MIB, MODES, save, stack

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
NARROWER, AS_WIDE, WIDER = (F32, BF16), (BF16, F16), (BF16, F32)
each_cast = pytest.mark.parametrize("cast", [NARROWER, AS_WIDE, WIDER], ids=str)


@pytest.fixture
def from_file(card, tmp_path):
    """The plain model, and the same one as a cast of its file."""

    def build(model, cast, vram_limit=None, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save(model.to(cast[0]).state_dict(), path)
        plain = copy.deepcopy(model.to(cast[1])).to(card.device)
        for parameter in model.parameters():
            parameter.data.zero_()
        aimdo.configure(vram_limit=vram_limit)
        return plain, aimdo.offload(model, checkpoint=path, **options)

    return build


@pytest.fixture
def derivations(monkeypatch):
    made, stock = [], casts._Casts.__call__

    def counting(self, stored, result):
        made.append(len(result))
        stock(self, stored, result)

    monkeypatch.setattr(casts._Casts, "__call__", counting)
    return made


def step(plain, model, mode=torch.no_grad):
    """Returns the bytes uploaded."""
    before, weight = aimdo.stats(model).uploaded_bytes, plain[0].weight
    x = torch.randn(4, weight.shape[1], device=weight.device, dtype=weight.dtype)
    with mode():
        assert torch.equal(model(x), plain(x))
    return aimdo.stats(model).uploaded_bytes - before


def sources(model):
    return [layer.weight._weight.source for layer in model]


@each_cast
@pytest.mark.parametrize("mode", MODES)
def test_model_that_fits_is_derived_once(from_file, derivations, cast, mode):
    plain, model = from_file(stack(8), cast)
    assert not any(source.takes_ram for source in sources(model))
    assert step(plain, model, mode) == 8 * MIB // 4 * cast[0].itemsize
    assert [step(plain, model, mode) for _ in range(4)] == [0] * 4
    assert sum(derivations) == aimdo.stats(model).weight_bytes
    assert model[0].weight._weight.model.device.transfers().ring_bytes == 0


@each_cast
@pytest.mark.parametrize(
    ("limit", "ram"), [("3MiB", {"pinned_limit": 0}), ("8MiB", {"ram_limit": "2MiB"})]
)
def test_model_that_streams_needs_no_ram(from_file, cast, limit, ram):
    aimdo.configure(**ram)
    plain, model = from_file(stack(24), cast, limit)
    moved = [step(plain, model) for _ in range(8)]
    assert 0 < moved[-1] <= moved[0]
    assert not any(source.takes_ram for source in sources(model))


def test_resident_results_are_not_derived_again(from_file, derivations):
    plain, model = from_file(stack(24), AS_WIDE, "8MiB")
    for _ in range(4):
        derivations.clear()
        step(plain, model)
    figures = aimdo.stats(model)
    assert 0 < sum(derivations) == figures.weight_bytes - figures.resident_bytes < 10 * MIB


def test_ram_keeps_only_the_narrower_results_that_stream(from_file):
    plain, model = from_file(stack(24), NARROWER, "8MiB")
    model[0].weight._weight.model.make_addressable()  # as a raw pointer does
    moved = [step(plain, model) for _ in range(deriving_policy.PASSES_BEFORE_KEEPING + 6)]
    assert moved[-1] < 0.6 * moved[2]
    assert 0 < sum(isinstance(source, KeptResult) for source in sources(model)) < 20


def test_kept_results_are_given_back_when_ram_turns_short(from_file):
    plain, model = from_file(stack(24), NARROWER, "8MiB")
    kept = []
    for limit in (None, "2MiB"):
        aimdo.configure(ram_limit=limit)
        for _ in range(deriving_policy.PASSES_BEFORE_KEEPING + 2):
            step(plain, model)
        kept.append(sum(source.size for source in sources(model) if source.takes_ram))
    assert kept[0] > 4 * MIB
    assert kept[1] <= aimdo.stats().ram_bytes <= 2 * MIB


def test_write_to_a_kept_result_outlasts_it(from_file):
    plain, model = from_file(stack(24), NARROWER, "8MiB")
    for _ in range(deriving_policy.PASSES_BEFORE_KEEPING + 2):
        step(plain, model)
    index = next(at for at, each in enumerate(sources(model)) if isinstance(each, KeptResult))
    for each in (plain, model):
        each[index].weight.data[3].add_(1)
    assert sources(model)[index].origin is None
    step(plain, model)


def test_wider_results_stay_only_while_they_all_fit(from_file, monkeypatch):
    monkeypatch.setattr(forms, "PATIENCE_SECONDS_PER_BYTE", 0)
    plain, model = from_file(stack(16), WIDER, "12MiB")
    for limit, saved_bytes in (("12MiB", 8 * MIB), (None, 0), ("12MiB", 8 * MIB)):
        aimdo.configure(vram_limit=limit)
        assert [step(plain, model) for _ in range(10)][-1] == 0
        assert aimdo.stats(model).saved_bytes == saved_bytes


def test_raw_pointer_widens_the_model_only_for_a_while(from_file, monkeypatch):
    monkeypatch.setattr(forms, "PATIENCE_SECONDS_PER_BYTE", 0)
    plain, model = from_file(stack(16), WIDER, "12MiB")
    hook = model[3].register_forward_pre_hook(lambda layer, _: layer.weight.data_ptr() and None)
    assert [step(plain, model) for _ in range(8)][-1] > 0
    assert aimdo.stats(model).saved_bytes == 0
    hook.remove()
    assert [step(plain, model) for _ in range(8)][-1] == 0


@each_cast
def test_results_survive_eviction_writes_copies_and_restoring(card, from_file, cast):
    plain, model = from_file(stack(8), cast)
    step(plain, model)
    aimdo.configure(vram_limit="3MiB")
    step(plain, model)
    aimdo.configure(vram_limit=None)
    for each in (plain, model):
        each[2].weight.data[5].mul_(2)
    step(plain, model)
    step(plain, copy.deepcopy(model))
    restored = aimdo.restore(model).to(card.device)
    assert all(map(torch.equal, restored.parameters(), plain.parameters()))


@each_cast
def test_autocast_and_gradients_do_not_reach_the_derivation(card, from_file, cast):
    plain, model = from_file(stack(12), cast, "4MiB")
    gradients = []
    for each in (plain, model):
        x = torch.ones(4, 512, device=card.device, dtype=cast[1], requires_grad=True)
        with torch.autocast(card.device.type, BF16):
            each(x).float().sum().backward()
        gradients.append((x.grad, each[3].weight.grad))
    assert all(map(torch.equal, *gradients))


def test_threads_that_meet_at_an_empty_home_each_get_the_result(card, from_file, monkeypatch):
    plain, model = from_file(stack(1), NARROWER)
    x, stock = torch.ones(1, 512, device=card.device, dtype=BF16), casts._Casts.__call__
    results = []

    def run():
        with torch.no_grad():
            results.append(model(x))

    def interrupted(self, stored, result):
        monkeypatch.setattr(casts._Casts, "__call__", stock)
        result.fill_(255)
        (other := threading.Thread(target=run)).start()
        other.join()
        assert (result == 255).all()
        stock(self, stored, result)

    monkeypatch.setattr(casts._Casts, "__call__", interrupted)
    run()
    assert [torch.equal(each, plain(x)) for each in results] == [True, True]


def test_derivation_that_is_cut_short_leaves_nothing_behind(from_file, monkeypatch):
    plain, model = from_file(stack(4), NARROWER)

    def fail(self, stored, result):
        result.fill_(255)
        raise KeyboardInterrupt

    monkeypatch.setattr(casts._Casts, "__call__", fail)
    with pytest.raises(KeyboardInterrupt):
        step(plain, model)
    monkeypatch.undo()
    step(plain, model)


def test_weight_that_the_ring_cannot_hold_is_derived_in_pieces(card, from_file):
    layers = stack(12, MIB // 4)
    layers.append(nn.Linear(256, 8192))
    plain, model = from_file(layers, NARROWER, "6MiB")
    assert step(plain, model) >= 11 * MIB
    for _ in range(3):
        step(plain, model)


@each_cast
@pytest.mark.parametrize("limit", [None, "6MiB", "11MiB"])
def test_table_derives_only_the_rows_that_are_looked_up(card, from_file, derivations, cast, limit):
    layers = nn.Sequential(nn.Embedding(8192, 512), *stack(4))
    plain, model = from_file(layers, cast, limit)
    tokens = torch.tensor([[5, 8191, 5, 0]], device=card.device)
    for _ in range(6):
        derivations.clear()
        with torch.no_grad():
            assert torch.equal(model(tokens), plain(tokens))
    assert sum(derivations) < 5 * MIB


@pytest.mark.parametrize("way", [by_index, by_loop, *[by_groups] * HAS_GROUPS])
@pytest.mark.no_fake_driver
@pytest.mark.parametrize(("ram_limit", "bytes_for_each"), [("8MiB", 2), (None, 1)])
def test_experts_are_routed_as_stored_or_as_kept(card, from_file, way, ram_limit, bytes_for_each):
    aimdo.configure(ram_limit=ram_limit)
    model = Mixture(card, way)
    pair = from_file(model, NARROWER, 16 * card.unit)
    uploaded_by(pair, card, [[1]] * 3)
    assert uploaded_by(pair, card, [[5, 1, 5]]) == 3 * bytes_for_each * model.expert_bytes


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.to(model[0].weight.device, BF16),
        lambda model: model.double().half().float(),
        lambda model: [layer.to(torch.float8_e5m2) for layer in model] and model.bfloat16(),
    ],
)
def test_cast_of_an_offloaded_model_leaves_it_in_its_file(from_file, cast):
    plain, model = from_file(stack(8), (F32, F32), "4MiB")
    step(plain, model)
    parameters, before = list(model.parameters()), aimdo.stats(model).uploaded_bytes
    for each in (plain, model):
        cast(each)
    assert aimdo.stats(model).uploaded_bytes == before
    assert all(ours is now for ours, now in zip(parameters, model.parameters(), strict=True))
    assert not any(source.takes_ram for source in sources(model))
    step(plain, model)
    assert aimdo.stats(model).weight_bytes == sum(layer.weight.nbytes for layer in plain)


def test_derived_weights_can_be_packed(from_file):
    plain, model = from_file(stack(24), NARROWER, "8MiB", compress=True)
    step(plain, model)
    assert aimdo.stats(model).saved_bytes > 2 * MIB


@pytest.mark.no_fake_driver
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("warm_ups", [0, 2])
@pytest.mark.parametrize("units", [64, pytest.param(5, marks=pytest.mark.gpu)])
def test_replay_derives_the_homes_that_were_lost(card, tmp_path, warm_ups, units):
    model = Reader(card, 8, 2 * card.unit, table=True)
    save(model.state_dict(), tmp_path / "model.safetensors")
    model.bfloat16().seen = [each.bfloat16() for each in model.seen]
    aimdo.configure(vram_limit=units * card.unit)
    aimdo.offload(model, checkpoint=tmp_path / "model.safetensors")
    for _ in range(warm_ups):
        model()
    with capturing(card) as graph:
        model()
    for _ in range(2):
        assert model.shows_its_weights(graph.replay)
        model.weights[0]._weight.model.placement.vbar.shed(1 << 40)
