"""A replay reads the true weights, or says why it cannot."""

import gc
import inspect
import threading
from contextlib import ExitStack

import pytest
import torch

import aimdo
from aimdo_core.base import background
from support import wait_until
from support.graphs import Reader, SimGraph, capturing, patch_as_a_graph
from support.models import save

pytestmark = [
    pytest.mark.no_fake_driver,
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),
]
ROOMY, TIGHT = 64, 10


def offloaded(card, units, warm_ups=1, **options):
    aimdo.configure(vram_limit=units * card.unit)
    model = aimdo.offload(Reader(card, **options))
    for _ in range(warm_ups):
        model()
    return model


def captured(card, model, *inputs):
    with capturing(card) as graph:
        model(*inputs)
    return graph


def uploaded_by(run):
    before = aimdo.stats().uploaded_bytes
    run()
    return aimdo.stats().uploaded_bytes - before


def is_right(model, graph):
    """Twice, since the simulator orders a graph's work in two ways."""
    return model.shows_its_weights(graph.replay) and model.shows_its_weights(graph.replay)


def resident_and_streamed(model):
    resident = model.weights[0]._weight.model.dense.resident_segments()
    return [
        next(each for each in model.weights if (each._weight.segment in resident) is wanted)
        for wanted in (True, False)
    ]


@pytest.mark.parametrize("warm_ups", [0, 1, 3])
@pytest.mark.parametrize("units", [ROOMY, TIGHT])
def test_replays_and_eager_passes_take_turns(card, units, warm_ups):
    model = offloaded(card, units, warm_ups)
    graph = captured(card, model)
    for _ in range(3):
        assert is_right(model, graph)
        assert model.shows_its_weights(model)
    graph.replay()
    lacking = aimdo.stats().weight_bytes - aimdo.stats().resident_bytes
    assert uploaded_by(graph.replay) == lacking
    assert (lacking == 0) is (units == ROOMY)


def test_weight_that_is_used_twice_in_a_row_is_uploaded_once(card):
    model = offloaded(card, TIGHT)
    once, twice = captured(card, model), captured(card, model, sorted([*range(12)] * 2))
    assert is_right(model, once)
    assert is_right(model, twice)
    assert uploaded_by(twice.replay) == uploaded_by(once.replay) > 0


@pytest.mark.parametrize("units", [ROOMY, TIGHT])
def test_weights_give_way_between_replays_and_come_back(card, units):
    model = offloaded(card, units)
    graph = captured(card, model)
    assert is_right(model, graph)
    card.leave_free(2 * card.unit)
    with card.tensor(5 * card.unit):
        assert aimdo.stats(model).evicted_bytes > 0
    card.give_back()
    assert is_right(model, graph)


def test_replay_that_has_no_room_is_refused_until_there_is_some(card):
    model = offloaded(card, ROOMY)
    graph = captured(card, model)
    aimdo.configure(vram_limit=TIGHT * card.unit)
    with pytest.raises(torch.OutOfMemoryError, match="capture the graph again"):
        graph.replay()
    assert model.shows_its_weights(model)
    assert is_right(model, captured(card, model))


def test_replay_works_again_once_another_program_lets_go(card):
    model = offloaded(card, ROOMY)
    graph = captured(card, model)
    aimdo.configure(headroom=6 * card.unit)
    card.leave_free(card.unit)
    wait_until(lambda: aimdo.stats(model).evicted_bytes >= 4 * card.unit)
    aimdo.configure(headroom=0)
    card.leave_free(2 * card.unit)
    with pytest.raises(torch.OutOfMemoryError, match="when this graph was captured"):
        graph.replay()
    card.give_back()
    assert is_right(model, graph)


def test_allocation_during_the_capture_evicts_only_what_is_yet_to_be_read(card):
    model = offloaded(card, ROOMY, count=16)
    aimdo.configure(headroom=2 * card.unit)
    card.leave_free(6 * card.unit)
    with capturing(card) as graph:
        model([15, 0])
        with card.tensor(8 * card.unit):
            model(range(1, 15))
    assert is_right(model, graph)
    assert uploaded_by(graph.replay) > 0


def on_a_full_card(card):
    model = offloaded(card, ROOMY, count=32)
    aimdo.configure(headroom=2 * card.unit)
    card.leave_free(6 * card.unit)
    return model


def test_allocations_of_a_capture_add_up(card):
    model = on_a_full_card(card)
    with capturing(card) as graph, ExitStack() as tensors:
        for _ in range(5):
            tensors.enter_context(card.tensor(4 * card.unit))
        model()
    assert is_right(model, graph)


@pytest.mark.parametrize("reads_weights", [True, False])
def test_graph_that_is_yet_to_be_replayed_keeps_its_room(card, reads_weights):
    model = on_a_full_card(card)
    with capturing(card) as first, card.tensor(16 * card.unit):
        if reads_weights:
            model()
    for _ in range(4):
        model()
    second = captured(card, model)
    first.replay()
    assert is_right(model, second)


@pytest.mark.gpu
def test_weights_give_way_to_the_first_replay_of_an_older_graph(card):
    count = torch.zeros(1, device=card.device)
    with capturing(card) as graph:
        count += 1
        with card.tensor(16 * card.unit):
            count += 1
    model = on_a_full_card(card)
    graph.replay()
    assert count.item() == 2
    is_deferred = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    assert (aimdo.stats(model).evicted_bytes > 0) is is_deferred
    assert model.shows_its_weights(model)


@pytest.mark.sim
def test_nothing_is_evicted_during_a_capture_once_other_work_may_be_queued(card):
    model, vbar = offloaded(card, ROOMY), aimdo.VBAR(2 * card.unit)
    with capturing(card):
        with vbar.pinned(0, vbar.size):
            pass
        card.leave_free(0)
        with pytest.raises(torch.OutOfMemoryError), card.tensor(card.unit):
            pass
        assert aimdo.stats(model).evicted_bytes == 0


def test_edit_of_a_resident_weight_shows_in_the_next_replay(card):
    model = offloaded(card, TIGHT)
    graph = captured(card, model)
    graph.replay()
    resident, _ = resident_and_streamed(model)
    resident[:100].add_(1)
    assert is_right(model, graph)


CHANGES = {
    "edit": (lambda model, streamed: streamed.mul_(2), "has been changed"),
    "data": (lambda model, streamed: setattr(streamed, "data", streamed * 2), "replaced"),
    "restore": (lambda model, streamed: aimdo.restore(model), "restored"),
    "unlock": (lambda model, streamed: aimdo.configure(pinned_limit=0), "page-locked"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_replay_after_a_change_that_it_cannot_follow_is_refused(card, change):
    model = offloaded(card, TIGHT)
    graph = captured(card, model)
    graph.replay()
    make, reason = CHANGES[change]
    make(model, resident_and_streamed(model)[1])
    for _ in range(2):
        with pytest.raises(aimdo.CaptureError, match=f"{reason}.*capture it again"):
            graph.replay()
    aimdo.configure(pinned_limit=None)
    assert is_right(aimdo.offload(model), captured(card, model))


def test_graph_keeps_no_model_alive(card):
    model = offloaded(card, TIGHT)
    graph = captured(card, model)
    graph.replay()
    del model
    gc.collect()
    background.catch_up()
    assert (aimdo.stats().vram_bytes, aimdo.stats().pinned_host_bytes) == (0, 0)
    with pytest.raises(aimdo.CaptureError):
        graph.replay()


@pytest.mark.gpu  # the simulator's kernels read only its own memory
def test_memory_that_stands_for_a_weight_lasts_as_long_as_the_graph(card):
    model = offloaded(card, TIGHT)
    model.weights[3].data = values = torch.ones_like(model.seen[3])
    graph = captured(card, model)
    values.add_(1)
    del values
    model()
    assert is_right(model, graph)


def test_replay_is_refused_while_other_code_has_a_weights_memory(card):
    model = offloaded(card, ROOMY)
    graph = captured(card, model)
    held = model.weights[2]._weight.hand_over()
    with pytest.raises(aimdo.CaptureError, match=r"other code has the memory of 'weights\.2'"):
        graph.replay()
    del held


def test_write_cannot_be_captured(card):
    model = offloaded(card, ROOMY)
    with capturing(card), pytest.raises(aimdo.CaptureError, match="cannot write to"):
        model.weights[0].add_(1)
    assert model.shows_its_weights(model)


def test_capture_without_page_locked_ram_says_so(card):
    aimdo.configure(pinned_limit=0)
    model = offloaded(card, TIGHT)
    with capturing(card), pytest.raises(torch.OutOfMemoryError, match="raise pinned_limit"):
        model()
    assert model.shows_its_weights(model)


@pytest.mark.parametrize("drop", ["reset", "del"])
def test_table_without_room_is_read_on_the_host_until_the_graph_goes(card, drop):
    model = offloaded(card, TIGHT, table=True)
    graph, table = captured(card, model), model.table.weight
    assert is_right(model, graph)
    assert uploaded_by(graph.replay) < 12 * card.unit
    table[7].add_(1)
    assert is_right(model, graph)
    held = aimdo.stats().pinned_host_bytes
    if drop == "reset":
        graph.reset()
    else:
        del graph
        background.catch_up()
    assert aimdo.stats().pinned_host_bytes == held - table.nbytes


@pytest.mark.parametrize("locks_files", [True, pytest.param(False, marks=pytest.mark.sim)])
def test_weights_stream_from_their_file_until_it_is_written_to(card, tmp_path, locks_files):
    model = Reader(card)
    path = save(model.state_dict(), tmp_path / "model.safetensors")
    if not locks_files:
        card.fail("lock_host", times=1000)
    aimdo.configure(vram_limit=TIGHT * card.unit)
    graph = captured(card, aimdo.offload(model, checkpoint=path))
    assert is_right(model, graph)
    path.write_bytes(b"")
    if locks_files:
        with pytest.raises(aimdo.CaptureError, match="has been written to"):
            graph.replay()
        graph = captured(card, model)
    assert is_right(model, graph)


def test_another_model_may_come_and_run_on_another_thread(card):
    model = offloaded(card, 2 * TIGHT, count=24)
    graph = captured(card, model)
    other, results = aimdo.offload(Reader(card, 6, card.unit // 2)), []
    thread = threading.Thread(
        target=lambda: results.extend(other.shows_its_weights(other) for _ in range(20))
    )
    thread.start()
    results += [is_right(model, graph) for _ in range(10)]
    thread.join()
    assert results == [True] * 30


@pytest.mark.sim
def test_capture_may_end_in_two_steps(card):
    """As torch 2.14 lets it, for a look at the graph in between."""

    class Inspected(SimGraph):
        capture_end_pre = inspect.unwrap(SimGraph.capture_end)

    patch_as_a_graph(Inspected)
    model = offloaded(card, TIGHT)
    graph = Inspected(card)
    graph.capture_begin()
    model()
    graph.capture_end_pre()
    assert model.shows_its_weights(graph.replay)
