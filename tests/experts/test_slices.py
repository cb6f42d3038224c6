"""Operators that read some slices of a stacked weight move only those, with the same results."""

import copy
import logging
import threading

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.experts import reference, sending
from aimdo_core.tensor import slices
from support.mixtures import (
    HAS_GROUPS,
    PROMPT,
    WAYS,
    WIDTH,
    Mixture,
    by_groups,
    by_index,
    by_index_select,
    by_loop,
    by_whole,
    inputs,
    routed,
    short_of_room,
    uploaded_by,
)
from support.models import input_for, plain_and_offloaded, run_python, save, stack


@pytest.mark.parametrize("way", WAYS)
def test_only_the_experts_that_are_absent_are_uploaded(card, way):
    pair = short_of_room(Mixture(card, way), card)
    each = 3 * pair[1].expert_bytes
    assert uploaded_by(pair, card, [[1, 3]] * 2) < 4 * each
    assert uploaded_by(pair, card, [[3, 1, 1], [1], [3, 3]]) == 0
    assert uploaded_by(pair, card, [[5, 1, 5, 15]]) == 2 * each
    assert uploaded_by(pair, card, [[15, 5]]) == 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.no_fake_driver
def test_packed_experts_move_in_fewer_bytes(card, way):
    model = Mixture(card, way)
    plain = copy.deepcopy(model).to(card.device)
    aimdo.configure(vram_limit=16 * card.unit)
    pair = plain, aimdo.offload(model, compress=True)
    uploaded_by(pair, card, [[1, 3]] * 2)
    assert 0.6 < uploaded_by(pair, card, [[5, 1, 5], [5]]) / (3 * model.expert_bytes) < 0.75
    uploaded_by(pair, card, [PROMPT[::15]])
    assert all(map(torch.equal, model.cpu().parameters(), plain.cpu().parameters()))


@pytest.mark.parametrize("way", [by_index, by_loop, *[by_groups] * HAS_GROUPS])
@pytest.mark.no_fake_driver
def test_prompt_uploads_no_expert_twice_and_leaves_its_favourites(card, way, weight_form):
    pair = short_of_room(Mixture(card, way), card)
    uploaded_by(pair, card, [[0]] * 2)
    prompt = PROMPT + [9, 12] * 100
    assert uploaded_by(pair, card, [prompt]) <= 3 * 15 * pair[1].expert_bytes
    # A loop does not show how many vectors an expert is applied to.
    assert way is by_loop or uploaded_by(pair, card, [[9, 12]]) == 0


def test_prompt_sends_each_weight_before_it_is_asked_for(card, monkeypatch):
    pair = short_of_room(Mixture(card, layers=6), card, 40)
    uploaded_by(pair, card, [[0]] * 2)
    early, arrive = [], sending.Prefetch.arrive
    monkeypatch.setattr(
        sending.Prefetch, "arrive", lambda ahead: (early.append(len(ahead.sent)), arrive(ahead))
    )
    assert uploaded_by(pair, card, [PROMPT]) == 6 * 15 * pair[1].expert_bytes
    assert early == [15] * 10  # all but the first two, which show that it is a sweep


@pytest.mark.parametrize("in_a_file", [False, True])
def test_first_prompt_is_sent_ahead_too_by_another_thread(card, monkeypatch, tmp_path, in_a_file):
    model, threads, send = Mixture(card, layers=6), [], sending.Sender.send
    plain = copy.deepcopy(model).to(card.device)
    checkpoint = save(model.state_dict(), tmp_path / "model") if in_a_file else None
    aimdo.configure(vram_limit=40 * card.unit)
    aimdo.offload(model.to("meta") if in_a_file else model, checkpoint=checkpoint)

    def noted(sender, moves, *rest):
        threads.extend([threading.current_thread().name] * bool(moves := list(moves)))
        send(sender, moves, *rest)

    monkeypatch.setattr(sending.Sender, "send", noted)
    uploaded_by((plain, model), card, [PROMPT])
    assert sum(name.startswith("aimdo-sending") for name in threads) >= 8


@pytest.mark.no_fake_driver
def test_prompt_that_leaves_experts_out_is_not_sent_ahead(card):
    pair = short_of_room(Mixture(card, layers=6), card, 40)
    uploaded_by(pair, card, [[0]] * 2)
    assert uploaded_by(pair, card, [list(range(8)) * 32]) == 6 * 7 * pair[1].expert_bytes


READS = {
    "whole": lambda w, ids: w * 2,
    "negative": lambda w, ids: w[ids - 16],
    "int32": lambda w, ids: w[ids.int()],
    "on the host": lambda w, ids: w[ids.cpu()],
    "a list": lambda w, ids: w[[2, 7, 2]],
    "a matrix of ids": lambda w, ids: w[ids.view(2, 2)],
    "transposed ids": lambda w, ids: w[ids.view(2, 2).T],
    "many ids": lambda w, ids: w[ids.repeat(20)],
    "no ids": lambda w, ids: w[ids[:0]],
    "a mask": lambda w, ids: w[torch.arange(16, device=ids.device) % 5 == 0],
    "two indices": lambda w, ids: w[ids, ids],
    "another dimension": lambda w, ids: w[:, ids],
    "selected in another": lambda w, ids: w.index_select(1, ids),
    "one id": lambda w, ids: w[ids[1]].clone(),
    "every other id": lambda w, ids: w[ids[::2]],
    "one selected": lambda w, ids: w.index_select(0, ids[0]),
    "part of each": lambda w, ids: w[:, 8:24, 1::3][ids],
    "part of the stack": lambda w, ids: w[2:][ids],
    "a run": lambda w, ids: w[3:6] + 1,
    "part of one": lambda w, ids: w[7, 5:9].T.contiguous(),
    "two at once": lambda w, ids: w[2] + w[11],
    "as bytes": lambda w, ids: w.view(torch.uint8)[ids],
    "finer slices": lambda w, ids: w.view(32, -1, WIDTH)[ids],
    "beyond its view": lambda w, ids: torch.as_strided_copy(w[5], [9], [1], 3),
    "an undeclared view": lambda w, ids: torch.ops.aten._unsafe_view(w[5], [-1]).clone(),
    "an empty view": lambda w, ids: w[5, :0].clone(),
}


@pytest.mark.parametrize("inference", [False, True])
def test_any_read_of_a_routed_weight_is_the_plain_ones(card, weight_form, inference):
    plain, model = pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 2)
    ids = torch.tensor([3, 9, 3, 0], device=card.device)
    for name, read in READS.items():
        with torch.inference_mode(inference):
            ours, theirs = read(model.layers[1].up, ids), read(plain.layers[1].up, ids)
        assert torch.equal(ours, theirs), name
        assert ours.stride() == theirs.stride(), name
    assert routed(model) == 6


@pytest.mark.parametrize("inference", [False, True])
def test_any_read_within_a_call_is_the_plain_ones_too(card, weight_form, inference):
    """There, indexing takes a fast path."""
    plain, model = pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 2)
    ids, seen = torch.tensor([3, 9, 3, 0], device=card.device), []

    def reading(x, weight, chosen):
        if not seen:
            seen.extend(read(weight, ids) for read in READS.values())
        return by_index(x, weight, chosen)

    model.way = reading
    with torch.inference_mode(inference):
        model(*inputs(model, card, [1]))
    theirs = [read(plain.layers[0].up, ids) for read in READS.values()]
    for name, ours, expected in zip(READS, seen, theirs, strict=True):
        assert torch.equal(ours, expected), name
        assert (type(ours), ours.stride()) == (torch.Tensor, expected.stride()), name


@torch.no_grad()
def test_indexing_in_a_call_skips_dispatch_unless_a_mode_would_see_it(card, monkeypatch):
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 2)
    dispatched, take_listed = [], slices.take_listed
    monkeypatch.setattr(
        slices, "take_listed", lambda *given: dispatched.append(1) or take_listed(*given)
    )
    uploaded_by(pair, card, [[1, 5]])
    assert not dispatched
    with torch.device(card.device):
        uploaded_by(pair, card, [[1, 5]])
    assert len(dispatched) == 6


@pytest.mark.gpu
def test_index_out_of_range_is_an_assertion_on_the_device():
    script = """if True:
        import torch
        from support.cards import open_card
        from support.mixtures import Mixture, inputs, short_of_room, uploaded_by
        card = open_card()
        pair = short_of_room(Mixture(card, layers=1), card, 6)
        uploaded_by(pair, card, [[1, -16]] * 3)
        print("fine so far", flush=True)
        print(pair[1](*inputs(pair[1], card, [16])).sum().item())
    """
    result = run_python("-c", script)
    assert result.stdout == "fine so far\n"
    assert "assert" in result.stderr.lower() or torch.version.hip


@pytest.mark.sim  # on a GPU, it ends the context
def test_index_out_of_range_is_torchs_error(card):
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]])
    for ids in ([16], [-17], [0] * 99 + [16]):
        with pytest.raises(IndexError, match="out of bounds for dimension 0 with size 16"):
            pair[1].layers[0].up[torch.tensor(ids)]
    uploaded_by(pair, card, [[1, 3]])


@pytest.mark.no_fake_driver
def test_experts_in_one_flat_matrix(card, weight_form):
    def by_flat(x, weight, ids):
        return by_index(x, weight.view(16, -1, weight.shape[-1]), ids)

    model = Mixture(card, by_flat)
    for layer in model.layers:
        layer.up.data, layer.down.data = layer.up.flatten(0, 1), layer.down.flatten(0, 1)
    pair = short_of_room(model, card)
    uploaded_by(pair, card, [[1, 3]] * 3)
    assert routed(model) == 6
    # Packed in one piece at first, they are packed again by the slice in their own time.
    assert weight_form == "packed" or uploaded_by(pair, card, [[1, 4]]) == 3 * model.expert_bytes


class Quantised(nn.Module):
    """Two 4-bit values to a byte, and a scale for every four."""

    def __init__(self, card, keep):
        super().__init__()
        rows = card.unit // 2 // WIDTH
        keep(self, "codes", torch.randint(256, (16, rows, WIDTH), dtype=torch.uint8))
        keep(self, "scales", torch.rand(16, rows, WIDTH // 2, 1).half())

    def forward(self, ids):
        codes = self.codes[ids]
        values = torch.stack([codes & 15, codes >> 4], -1).view(*codes.shape[:2], -1, 4)
        return (values * self.scales[ids]).float().sum((2, 3))


def as_parameter(module, name, tensor):
    module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))


@pytest.mark.parametrize("keep", [as_parameter, nn.Module.register_buffer])
def test_quantised_experts_and_their_scales(card, keep):
    class Layers(nn.ModuleList):
        def forward(self, ids):
            return sum(layer(ids) for layer in self)

    plain, model = plain_and_offloaded(
        Layers(Quantised(card, keep) for _ in range(3)), card, 24 * card.unit
    )
    for chosen in ([1, 3], [1, 3], [1, 3], [3, 8]):
        ids, before = torch.tensor(chosen, device=card.device), aimdo.stats(model).uploaded_bytes
        assert torch.equal(model(ids), plain(ids))
    figures = aimdo.stats(model)
    assert 0 < figures.uploaded_bytes - before <= 3 * card.unit  # an expert for each layer
    assert (routed(model), figures.kept_bytes) == (6, 0)


@pytest.mark.parametrize("pinned_limit", [None, 0, 20])
def test_experts_from_a_file_or_beyond_the_pinned_limit(card, tmp_path, caplog, pinned_limit):
    model = Mixture(card)
    path, plain = save(model.state_dict(), tmp_path / "m.safetensors"), copy.deepcopy(model)
    limit = pinned_limit and pinned_limit * card.unit
    aimdo.configure(vram_limit=16 * card.unit, pinned_limit=limit)
    pair = plain.to(card.device), aimdo.offload(model.to("meta"), checkpoint=path)
    with caplog.at_level(logging.WARNING, "aimdo"):
        uploaded_by(pair, card, [[1, 3]] * 3)
        assert uploaded_by(pair, card, [[5, 1, 6, 5], [6]]) == 2 * 3 * model.expert_bytes
        uploaded_by(pair, card, [PROMPT])
    assert caplog.text.count("experts are not page-locked") == (limit is not None)
    locked = aimdo.stats(model).pinned_host_bytes
    assert locked >= 36 * card.unit if limit is None else limit / 2 <= locked <= limit


def test_lowering_the_pinned_limit_unlocks_experts_and_raising_it_locks_them(card):
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 2)
    aimdo.configure(pinned_limit=10 * card.unit)
    assert 0 < aimdo.stats().pinned_host_bytes <= 10 * card.unit
    assert uploaded_by(pair, card, [[4], [4]]) == 3 * pair[1].expert_bytes
    aimdo.configure(pinned_limit=None)
    uploaded_by(pair, card, [[5]])
    assert aimdo.stats().pinned_host_bytes >= 36 * card.unit


class OnAGpu(reference.Kernels):
    def __init__(self, device):
        super().__init__(device)
        self.read_host_memory = False


def test_without_kernels_only_routed_experts_move_and_it_says_so_once(card, caplog, monkeypatch):
    from aimdo_core.experts import choosing

    def pick(triton, reference):
        raise ImportError("No module named 'triton'")

    monkeypatch.setattr(card.context.runtime, "pick_kernel", pick)
    monkeypatch.setattr(choosing, "kernels_for", choosing.kernels_for.__wrapped__)
    monkeypatch.setattr(choosing, "Kernels", OnAGpu)
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 2)
    assert uploaded_by(pair, card, [[5, 1, 5], [5]]) == 3 * pair[1].expert_bytes
    assert caplog.text.count("kernels for routed experts cannot run here") == 1
    assert "Install triton" in caplog.text


@pytest.mark.no_fake_driver
def test_model_that_fits_or_reads_its_stacks_whole_routes_nothing(card):
    for way, room in ((by_index, 64), (by_whole, 24)):
        pair = short_of_room(Mixture(card, way), card, room)
        uploaded_by(pair, card, [[1, 3]] * 3)
        assert (routed(pair[1]), aimdo.stats(pair[1]).expert_hit_rate) == (0, None)


@torch.no_grad()
@pytest.mark.no_fake_driver
def test_dense_model_with_a_small_stack_routes_nothing(card):
    model = stack(16, card.unit)
    model.positions = nn.Parameter(torch.randn(4, 96, 256))
    plain, model = plain_and_offloaded(model, card, 8 * card.unit)
    model(input_for(model, card))
    assert torch.equal(model.positions[2] + 1, plain.positions[2] + 1)
    assert routed(model) == 0


@pytest.mark.parametrize("way", [by_index, by_loop, *[by_groups] * HAS_GROUPS])
@pytest.mark.no_fake_driver
def test_gradients_are_the_plain_models(card, way):
    pair = short_of_room(Mixture(card, way).requires_grad_(), card)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in pair]
    for chosen in ([1, 3, 9, 4], [3, 2], [9, 1]):
        x, ids = inputs(pair[0], card, chosen)
        for model, optimiser in zip(pair, optimisers, strict=True):
            model(x, ids).square().mean().backward()
            optimiser.step()
        for theirs, ours in zip(*(each.parameters() for each in pair), strict=True):
            assert torch.equal(ours.grad, theirs.grad)
    assert routed(pair[1])


@pytest.mark.no_fake_driver
@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("way", "warm_ups"), [(by_index, 0), (by_index_select, 0), *[(by_groups, 2)] * HAS_GROUPS]
)
def test_compiled_model_gives_the_plain_ones_bits_and_uploads_no_stack_whole(card, way, warm_ups):
    torch.compiler.reset()
    pair = short_of_room(Mixture(card, way, layers=1, experts=48), card, 26)
    uploaded_by(pair, card, [[1, 3]] * warm_ups)
    for model in pair:
        model.compile()
    uploaded_by(pair, card, [[1, 3]] * 3)
    # A kernel that the compiler wrote reads them in RAM, where nothing counts it.
    assert uploaded_by(pair, card, [[1, 40]]) <= pair[1].expert_bytes * (way is not by_index_select)
    assert uploaded_by(pair, card, [[1, 40]]) == 0
    assert way is by_index_select or aimdo.stats(pair[1]).expert_hit_rate > 0.5
    assert routed(pair[1]) == 2


@pytest.mark.no_fake_driver
def test_without_virtual_memory_only_routed_experts_move_and_it_says_so():
    script = """if True:
        from support.cards import open_card
        from support.mixtures import Mixture, short_of_room, uploaded_by
        card = open_card()
        pair = short_of_room(Mixture(card), card)
        uploaded_by(pair, card, [[1, 3]] * 3)
        print(uploaded_by(pair, card, [[1, 3, 1]]) / pair[1].expert_bytes)
    """
    result = run_python("-c", script, AIMDO_VIRTUAL_MEMORY="0")
    assert result.stdout == "6.0\n", result.stderr
    assert result.stderr.count("routed experts cannot be cached") == 1
