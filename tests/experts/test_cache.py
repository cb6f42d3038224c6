"""What the cache of experts keeps, how it gives way, and what changes to a weight do to it."""

import copy
import random
import threading
import time

import pytest
import torch

import aimdo
from aimdo_core.engine.expert_store import PATIENCE_PASSES
from aimdo_core.experts import choosing
from aimdo_core.torch_compat.plain_tensors import bytes_of, storage_at
from support.mixtures import (
    WAYS,
    Mixture,
    by_index,
    by_whole,
    inputs,
    routed,
    short_of_room,
    uploaded_by,
)
from support.models import input_for, plain_and_offloaded, save, stack


def skewed(favourites, count):
    chance = random.Random(favourites[0])
    odds = [20 if expert in favourites else 1 for expert in range(16)]
    return [chance.choices(range(16), odds, k=2) for _ in range(count)]


@pytest.mark.no_fake_driver
def test_favourites_stay_through_other_experts_and_follow_a_change_of_subject(card):
    pair = short_of_room(Mixture(card), card, 12)  # room for five in each layer
    for favourites in ([2, 7, 11], [0, 5, 14]):
        uploaded_by(pair, card, skewed(favourites, 90))
        uploaded_by(pair, card, [[other] for other in range(16)])
        assert uploaded_by(pair, card, [favourites]) == 0


@pytest.mark.no_fake_driver
def test_cycle_through_more_than_it_holds_still_hits(card):
    pair = short_of_room(Mixture(card), card, 20)
    cycle = [[expert] for expert in range(16)]
    uploaded_by(pair, card, cycle * 2)
    assert uploaded_by(pair, card, cycle) < 0.55 * 16 * 3 * pair[1].expert_bytes


@torch.no_grad()
@pytest.mark.no_fake_driver
def test_layers_share_its_memory_by_need(card):
    model = short_of_room(Mixture(card), card, 12)[1]
    x, (one, *_) = inputs(model, card, [0] * 11)
    wide = torch.arange(11, device=card.device)
    for _ in range(6):
        before = aimdo.stats(model).uploaded_bytes
        model(x, [one, wide, one])
    assert aimdo.stats(model).uploaded_bytes == before


@pytest.mark.no_fake_driver
def test_stats_and_report_show_recent_hits_and_bytes_for_a_pass(card, tmp_path):
    pair = short_of_room(Mixture(card), card, 8)  # room for two or three in each layer
    uploaded_by(pair, card, [[0, 1]] * 20)
    expected = uploaded_by(pair, card, [[0, 1, 2 + at % 7, 15 - at % 7] for at in range(16)]) // 16
    for figures in (aimdo.stats(pair[1]), aimdo.stats()):
        assert figures.expert_bytes_per_pass == expected > 0
        assert figures.expert_hit_rate == 1 - expected / (4 * 3 * pair[1].expert_bytes) >= 0.5
        assert (figures.verdict, figures.vram_bytes) == ("bus", 8 * card.unit)
        assert figures.resident_bytes <= figures.vram_bytes
        assert f"{figures.expert_hit_rate:.1%}" in str(figures)
    aimdo.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"{figures.expert_hit_rate:.1%}" in page
    assert "routed" in page


def test_it_gives_way_before_dense_weights_do_and_grows_back(card):
    pair = short_of_room(Mixture(card), card, 64)
    card.leave_free(24 * card.unit)
    aimdo.configure(headroom=2 * card.unit)
    uploaded_by(pair, card, skewed([1, 2], 12))
    held = aimdo.stats(pair[1]).vram_bytes
    with card.tensor(15 * card.unit):  # and one more for the slices that a pass gathers
        assert aimdo.stats(pair[1]).vram_bytes <= held - 12 * card.unit
        uploaded_by(pair, card, skewed([1, 2], 12) + [[1]] * 3)
        assert uploaded_by(pair, card, [[1]] * 3) == 0
    uploaded_by(pair, card, skewed([3, 4], 12))
    assert aimdo.stats(pair[1]).vram_bytes >= held - 2 * card.unit


@pytest.mark.sim
@torch.no_grad()
def test_it_regains_what_a_prompt_has_left_in_torchs_cache(card):
    """The inputs' size is no sign of that under a static cache, whose mask outweighs the tokens."""
    model = short_of_room(Mixture(card, layers=6), card, 128)[1]
    card.leave_free(64 * card.unit)
    aimdo.configure(headroom=2 * card.unit)
    token = inputs(model, card, [1])

    def as_a_prompt(x, weight, ids):
        with card.tensor(9 * card.unit):  # as torch's cache would keep it
            pass
        return by_index(x, weight, ids) + weight[:2].sum()

    def run(way, count):
        model.way = way
        for _ in range(count):
            model(*token)
        return aimdo.stats(model).vram_bytes

    held = run(by_index, 4)
    with card.tensor(5 * card.unit):  # so that the cache is emptied just before the prompt
        pass
    assert run(as_a_prompt, 1) <= held - 6 * card.unit
    assert run(by_index, 5) >= held - 2 * card.unit


@pytest.mark.gpu
def test_its_own_tensors_keep_no_block_that_a_prompt_has_freed(card):
    pair = short_of_room(Mixture(card), card)
    pair[1].layers[0].dense.sum()  # placing the model empties torch's cache too
    torch.empty(32 * card.unit, dtype=torch.uint8, device=card.device)
    held = torch.cuda.memory_reserved()
    pair[1].layers[0].up[torch.tensor([1], device=card.device)]
    torch.cuda.empty_cache()
    assert routed(pair[1]) == 3
    assert torch.cuda.memory_reserved() < held - 16 * card.unit


def test_limit_that_falls_and_rises_at_random_changes_no_result(card, weight_form):
    chance = random.Random(0)
    pair = short_of_room(Mixture(card), card)
    for _ in range(25):
        aimdo.configure(vram_limit=chance.choice([8, 10, 16, 30, 50]) * card.unit)
        pair[0].way = pair[1].way = chance.choice([*WAYS, by_whole])
        uploaded_by(pair, card, [chance.choices(range(16), k=3) for _ in range(2)])
        assert aimdo.stats().vram_bytes <= card.context.limits.vram_limit


@pytest.mark.no_fake_driver
def test_model_that_comes_to_fit_is_held_whole_again(card):
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1]] * 2)
    aimdo.configure(vram_limit=None)
    uploaded_by(pair, card, [[1]] * (PATIENCE_PASSES + 4))
    figures = aimdo.stats(pair[1])
    assert (routed(pair[1]), figures.verdict, figures.pinned_host_bytes) == (0, "fits", 0)
    assert figures.resident_bytes == figures.weight_bytes


@pytest.mark.no_fake_driver
def test_weights_that_every_pass_reads_in_full_stream_until_decoding_begins(card, caplog):
    pair = short_of_room(Mixture(card), card, 24)
    uploaded_by(pair, card, [[1]])
    pair[0].way = pair[1].way = by_whole
    uploaded_by(pair, card, [[1]] * (PATIENCE_PASSES + 3))
    assert routed(pair[1]) == 0
    pair[0].way = pair[1].way = by_index
    uploaded_by(pair, card, [[1]] * 2)
    assert (routed(pair[1]), uploaded_by(pair, card, [[1]]), caplog.text) == (6, 0, "")


@torch.no_grad()
@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.no_fake_driver
def test_another_model_gets_its_memory_and_an_idle_one_gives_it_back(card, in_turn):
    pair = short_of_room(Mixture(card), card, 24)
    uploaded_by(pair, card, skewed([1], 3))
    plain, dense = plain_and_offloaded(stack(12, card.unit), card, 24 * card.unit)
    x = input_for(plain, card)
    for _ in range(6):
        assert torch.equal(dense(x), plain(x))
        uploaded_by(pair, card, [[1]] * in_turn)
    assert aimdo.stats(dense).verdict == "fits"
    uploaded_by(pair, card, skewed([1], 8))
    assert aimdo.stats(pair[1]).vram_bytes >= 20 * card.unit


EDITS = {
    "one expert": lambda model: model.layers[1].up[3].mul_(2),
    "a state dict": lambda model: model.load_state_dict(
        {name: each.cpu().flip(0) for name, each in model.state_dict().items()}
    ),
    "new data": lambda model: setattr(model.layers[0].down, "data", model.layers[0].down * 3),
    "a cast": lambda model: model.half(),
    "a raw pointer": lambda model: model.layers[2].up.data_ptr(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.no_fake_driver
def test_edit_reaches_experts_that_are_cached(card, tmp_path, weight_form, edit, from_file):
    model = Mixture(card)
    options = (
        {"checkpoint": save(model.state_dict(), tmp_path / "m.safetensors")} if from_file else {}
    )
    aimdo.configure(vram_limit=24 * card.unit)
    pair = copy.deepcopy(model).to(card.device), aimdo.offload(model, **options)
    uploaded_by(pair, card, [[1, 3]] * 3)
    for each in pair:
        EDITS[edit](each)
    uploaded_by(pair, card, [[3, 1], [1, 3], [3, 1]])
    assert routed(model) == 6
    # What an edit has unpacked is packed again in its own time.
    assert weight_form == "packed" or uploaded_by(pair, card, [[1, 3]]) == 0


def test_copy_and_restored_model_have_the_weights_and_nothing_stays_locked(card):
    plain, model = pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 2)
    duplicate = copy.deepcopy(model)
    aimdo.restore(model)
    assert aimdo.stats(model).vram_bytes == aimdo.stats(model).pinned_host_bytes == 0
    uploaded_by((plain, model.to(card.device)), card, [[2, 3]])
    uploaded_by((plain, duplicate), card, [[2, 3]] * 2)
    assert routed(duplicate) == 6


def test_weight_whose_pointer_a_pass_takes_is_not_routed_again(card):
    def with_pointer(x, weight, ids):
        y = by_index(x, weight, ids)
        assert weight.shape[1] < weight.shape[2] or weight.data_ptr()
        return y

    pair = short_of_room(Mixture(card, with_pointer), card, 32)
    uploaded_by(pair, card, [[1, 3]] * 3)
    assert routed(pair[1]) == 3


def test_pointer_to_a_dense_weight_outlasts_the_routing_of_others(card):
    class Pointing(Mixture):
        def forward(self, x, ids):
            dense = self.layers[0].dense
            self.seen = storage_at(dense.data_ptr(), dense.nbytes, card.device)
            y = super().forward(x, ids)
            self.seen = bytes_of(self.seen).clone()
            return y

    plain, model = pair = short_of_room(Pointing(card), card)
    uploaded_by(pair, card, [[1]])
    assert routed(model) == 6
    assert torch.equal(model.seen, plain.seen)


def test_failure_between_planning_and_filling_leaves_no_empty_slot_behind(card, monkeypatch):
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1]] * 2)

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(choosing.kernels_for(card.context), "gather", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pair[1](*inputs(pair[1], card, [7]))
    uploaded_by(pair, card, [[7], [1]])


def test_allocation_waits_for_a_thread_that_has_it_pinned_and_takes_no_more_than_it_needs(card):
    pair = short_of_room(Mixture(card), card, 64)
    card.leave_free(24 * card.unit)
    aimdo.configure(headroom=2 * card.unit)
    uploaded_by(pair, card, [[1]] * 2)
    cache = pair[1].layers[0].up._weight.model.experts.pool
    pinned = threading.Event()
    launch = (card.context.current_stream(), lambda: (pinned.set(), time.sleep(0.3)))
    launcher = threading.Thread(target=cache.while_pinned, args=launch)
    launcher.start()
    pinned.wait()
    with card.tensor(8 * card.unit):
        assert cache.vbar.held_bytes() >= 6 * card.unit
        launcher.join()
    uploaded_by(pair, card, [[1, 2]])


def test_threads_share_it_while_the_limit_changes(card):
    plain, model = short_of_room(Mixture(card), card)
    wrong, chance = [], random.Random(0)
    cases = [inputs(model, card, chance.choices(range(16), k=2)) for _ in range(20)]
    expected = [plain(*case) for case in cases]

    def decode():
        with card.context.runtime.side_stream(card.context.ordinal)():
            results = [model(*case) for case in cases]
            wrong.append(
                sum(not torch.equal(*both) for both in zip(results, expected, strict=True))
            )

    card.context.wait()
    threads = [threading.Thread(target=decode) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        aimdo.configure(vram_limit=chance.choice([8, 16, 24]) * card.unit)
        threads[0].join(0.02)
    assert wrong == [0, 0, 0]
