"""A graph that reads routed experts finds them at each launch, wherever they then are."""

import pytest
import torch

import aimdo
from support.captured_experts import Captured, allow_captures
from support.graphs import Reader, capturing
from support.mixtures import Mixture, routed, short_of_room, uploaded_by

pytestmark = [
    pytest.mark.no_fake_driver,
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),
]


@pytest.fixture
def pair(card, monkeypatch):
    allow_captures(card, monkeypatch)
    return lambda: short_of_room(Mixture(card), card, 24)


def test_replays_fill_the_cache_and_outlast_its_shrinking_and_growing(card, pair):
    both = pair()
    uploaded_by(both, card, [[1]])
    graph, experts_bytes = Captured(card, *both), 6 * both[1].expert_bytes
    assert [graph.replay(), graph.replay()] == [experts_bytes, 0]
    uploaded_by(both, card, [[0, 2, 3, 5, 6, 7, 8, 10, 11, 12]] * 6)
    assert graph.replay() > 0
    aimdo.configure(vram_limit=8 * card.unit)
    graph.replay()
    assert aimdo.stats().vram_bytes <= 8 * card.unit
    aimdo.configure(vram_limit=30 * card.unit)
    assert [graph.replay() for _ in range(4)][-1] == 0
    assert aimdo.stats().vram_bytes >= 24 * card.unit


def test_replay_follows_work_on_another_stream(card, pair, monkeypatch):
    both, device = pair(), card.context
    uploaded_by(both, card, [[4, 9]] * 2)
    graph, waits, wait = Captured(card, *both), [], device.wait
    both[1].layers[0].up._weight.model.experts.pool.while_pinned(
        device.transfers().copy_stream, list
    )
    monkeypatch.setattr(device, "wait", lambda: waits.append(wait()))
    graph.graph.replay()
    assert waits
    graph.replay()


def test_replay_shows_an_edit(card, pair):
    both = pair()
    uploaded_by(both, card, [[4, 9]] * 2)
    graph = Captured(card, *both)
    graph.replay()
    for model in both:
        model.layers[1].up[9].neg_()
    assert graph.replay() > 0


def test_experts_stay_routed_while_a_graph_reads_them(card, pair):
    both = pair()
    uploaded_by(both, card, [[1]])
    graph = Captured(card, *both)
    aimdo.configure(vram_limit=None)
    assert [graph.replay() for _ in range(20)][-1] == 0
    assert routed(both[1]) == 6


@torch.no_grad()
def test_embedding_table_leaves_its_room_to_the_experts_while_a_graph_reads_it(card, monkeypatch):
    allow_captures(card, monkeypatch)
    model, reader = Mixture(card), Reader(card, 0, table=True)
    model.table = reader.table
    both, table_bytes = short_of_room(model, card, 32), reader.table.weight.nbytes
    for _ in range(3):
        model.table(torch.tensor([7], device=card.device))
        uploaded_by(both, card, [[1]])
    cache = model.table.weight._weight.model.experts.pool
    held = cache.vbar.held_bytes()
    with capturing(card) as graph:
        reader()
        expert = model.layers[0].up[torch.ones(1, dtype=torch.int64, device=card.device)]
    for _ in range(12):
        assert reader.shows_its_weights(graph.replay)
        model.table(torch.tensor([7, 9], device=card.device))  # as the next prompt does
        uploaded_by(both, card, [[1]])
    assert torch.equal(expert[0], both[0].layers[0].up[1])
    assert cache.vbar.held_bytes() >= held + table_bytes - 2 * card.unit
    graph.reset()
    aimdo.configure(vram_limit=None)
    for _ in range(12):
        model.table(torch.tensor([7], device=card.device))
        uploaded_by(both, card, [[1]])
    assert aimdo.stats(model).resident_bytes == aimdo.stats(model).weight_bytes


CHANGES = {
    "restore": aimdo.restore,
    "a lower pinned limit": lambda model: aimdo.configure(pinned_limit=0),
    "a replaced weight": lambda model: setattr(model.layers[0], "up", None),
    "a cast": lambda model: model.layers[0].half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_replay_that_would_read_what_is_gone_is_refused(card, pair, change):
    both = pair()
    uploaded_by(both, card, [[1]])
    graph = Captured(card, *both)
    graph.replay()
    CHANGES[change](both[1])
    with pytest.raises(aimdo.CaptureError, match=r"out of date.*capture it again"):
        graph.replay()


def test_capture_of_experts_that_are_not_page_locked_names_the_remedy(card, pair):
    aimdo.configure(pinned_limit=0)
    both = pair()
    uploaded_by(both, card, [[1]] * 2)
    with pytest.raises(aimdo.CaptureError, match="raise pinned_limit"):
        Captured(card, *both)
    uploaded_by(both, card, [[4, 9]])


@pytest.mark.gpu
@torch.no_grad()
def test_whole_passes_replay_with_any_routing_and_eager_ones_never_wait(card, weight_form):
    plain, model = both = short_of_room(Mixture(card), card)
    uploaded_by(both, card, [[1, 2]] * 3)
    x = torch.randn(2, 128, device=card.device).bfloat16()
    ids = torch.zeros(3, 2, dtype=torch.int64, device=card.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x, ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with capturing(card) as graph:
        y = model(x, ids)
    for _ in range(50):
        ids.random_(16)
        graph.replay()
        assert torch.equal(y, plain(x, ids))
