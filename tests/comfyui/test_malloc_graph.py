import gc
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from comfy_aimdo import control
from comfy_aimdo.malloc_graph import record

from .machine import MIB, ORDERED, PAGE, Refused, fill


def elsewhere(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def work(machine, sizes=(MIB, 3 * MIB), order=(0, 1), stream=0):
    addresses = [machine.allocate(size, ORDERED, stream) for size in sizes]
    for index in order:
        machine.free(addresses[index])
    return addresses


def blocks(machine, graph, count):
    """One pass as ComfyUI makes it. Returns its addresses, and whether anything broke."""
    with machine.allocation(2 * MIB, ORDERED) as state:
        addresses, breaks = {state}, []
        for _ in range(count):
            breaks.append(graph.iterate("block"))
            addresses.update(work(machine))
        breaks.append(graph.iterate())
    return addresses, any([*breaks, graph.pop()])


def test_replay_gets_the_same_addresses_however_often_a_scope_runs(machine):
    graph = control.record(machine.stream())
    graph.note = "ComfyUI's"
    addresses, broke = blocks(machine, graph, 3)
    assert (len(addresses), broke) == (3, False)
    for count in (3, 7, 1):
        graph.push()
        assert blocks(machine, graph, count) == (addresses, False)
    graph.push()
    assert blocks(machine, graph, 0) == ({min(addresses)}, False)
    graph.abort()
    assert (graph.peak_used, graph.virtual_bytes, graph.rogue_count) == (6 * MIB, 6 * MIB, 0)
    assert graph.physical_bytes == control.get_total_vram_usage() == 8 * MIB


@pytest.mark.sim
def test_replay_makes_no_driver_call(machine):
    graph = record(machine.stream())
    blocks(machine, graph, 2)

    def calls_in_a_pass():
        graph.push()
        before = machine.card.info().call_count
        blocks(machine, graph, 5)
        return machine.card.info().call_count - before

    assert min(calls_in_a_pass() for _ in range(3)) == 0  # the background poll makes some


DEPARTURES = {
    "size": lambda machine, graph: work(machine, (MIB, 4 * MIB)),
    "extra": lambda machine, graph: (work(machine), work(machine)),
    "missing": lambda machine, graph: None,
    "order": lambda machine, graph: work(machine, order=(1, 0)),
    "child": lambda machine, graph: (graph.push("new"), graph.pop(), work(machine)),
}


@pytest.mark.parametrize("departure", DEPARTURES)
def test_break_is_reported_once_by_its_own_scope(machine, departure):
    def run(body):
        graph.push("scope"), body(machine, graph)
        return graph.pop(), graph.pop(), graph.push()

    graph, usual = record(machine.stream()), lambda machine, graph: work(machine)
    outcomes = [run(body)[:2] for body in [usual, DEPARTURES[departure]] * 2]
    assert outcomes == [(False, False), (True, False), (False, False), (False, False)]


def test_asserted_break_fails_until_the_abort(machine):
    graph = record(machine.stream(), assert_graph_breaks=True)
    work(machine), graph.pop(), graph.push(), work(machine, order=(1, 0))
    for call in (graph.pop, graph.pop, graph.iterate, graph.pause):
        with pytest.raises(RuntimeError, match="aimdo memory compile error"):
            call()
    graph.abort(), graph.abort()
    with pytest.raises(RuntimeError, match="aborted"):
        graph.push()
    assert record(machine.stream()).pop() is False


def test_everything_else_passes_through(machine):
    outside, other = machine.allocate(MIB, ORDERED), machine.slow_stream()
    graph = record(machine.stream())
    machine.free(outside), machine.free(machine.allocate(MIB)), work(machine, stream=other)
    elsewhere(work, machine)
    graph.pause(), graph.pause(), work(machine)
    assert graph.peak_used == 0
    graph.resume(), work(machine)
    assert graph.peak_used == 4 * MIB


def test_use_stream(machine):
    graph, other = record(machine.stream()), machine.slow_stream()
    addresses = work(machine)
    with graph.use_stream(machine.stream(other)):
        assert work(machine, stream=other) == addresses
        assert set(work(machine)).isdisjoint(addresses)
    with pytest.raises(ZeroDivisionError), graph.use_stream(machine.stream(other)):
        _ = 1 / 0
    assert work(machine) == addresses
    with pytest.raises(ZeroDivisionError), graph.use_stream(machine.stream(other)):
        graph.pop(), elsewhere(graph.push), 1 / 0  # so that restoring fails


def test_memory_freed_on_another_stream_is_reused_only_after_its_work(machine):
    other, graph = machine.slow_stream(), record(machine.stream())
    address = machine.allocate(MIB, ORDERED)
    machine.tensor(address, MIB).fill_(1), machine.card.context.wait()
    seen = machine.read_later(address, MIB, other)
    machine.free(address, other)
    assert machine.allocate(MIB, ORDERED) == address
    machine.tensor(address, MIB).fill_(2)
    assert (seen(), graph.pop()) == (b"\1" * MIB, False)


def test_rogue_keeps_its_place_past_the_graph_and_any_thread_frees_it(machine):
    graph = record(machine.stream())
    rogue = machine.allocate(MIB, ORDERED)
    machine.tensor(rogue, MIB).fill_(8), work(machine, (PAGE, MIB)), graph.pop(), graph.push()
    with machine.allocation(MIB, ORDERED) as successor:
        machine.tensor(successor, MIB).fill_(0)
    graph.pop()
    assert graph.rogue_count == 1
    del graph
    gc.collect()
    assert (control.get_total_vram_usage(), machine.read(rogue, MIB)) == (8 * MIB, b"\x08" * MIB)
    elsewhere(machine.free, rogue)
    assert control.get_total_vram_usage() == 0


def test_chain_of_outputs_that_outlive_their_block_is_tolerated(machine):
    graph = record(machine.stream())
    for _ in range(3):
        x = machine.allocate(MIB, ORDERED)
        for _ in range(20):
            assert graph.iterate("block") is False
            x, previous = machine.allocate(MIB, ORDERED), x
            machine.free(previous)
        graph.iterate(), machine.free(x)
        assert graph.pop() is False
        graph.push()
    assert (graph.rogue_count, graph.peak_used, graph.physical_bytes) == (60, 2 * MIB, 8 * MIB)


def test_iterate_nests_other_names_and_never_leaves_the_root(machine):
    graph = record(machine.stream())
    assert graph.iterate() is False
    graph.iterate("outer"), graph.iterate("inner"), graph.iterate("inner"), work(machine)
    assert graph.iterate() is True
    graph.push("outer"), graph.iterate("outer")
    assert [graph.pop() for _ in range(4)] == [False] * 4
    with pytest.raises(RuntimeError, match="not active"):
        graph.pop()


def test_one_active_graph_for_each_thread(machine):
    first = record(machine.stream())
    for call in (lambda: record(machine.stream()), first.push, lambda: elsewhere(first.pop)):
        with pytest.raises(RuntimeError):
            call()
    first.pop()
    with pytest.raises(RuntimeError, match="not active"):
        first.pause()
    second = record(machine.stream())
    second.push("deep"), machine.allocate(MIB, ORDERED), second.abort()
    assert second.rogue_count == 1
    record(machine.stream()), gc.collect()  # dropped while active
    record(machine.stream()).pop()


def test_graph_memory_evicts_weights_and_is_not_evicted(machine):
    vbar = machine.vbar(2)
    fill(vbar), machine.leave_pages(0)
    graph = record(machine.stream())
    addresses = work(machine, (PAGE, MIB))
    assert vbar.loaded_size() == 0
    graph.pause()  # or it would serve torch's async allocator from those very bytes
    machine.leave_pages(-1)
    assert machine.tensor(addresses[0], PAGE).fill_(1).all()
    assert control.get_total_vram_usage() == graph.physical_bytes


@pytest.mark.sim
def test_running_out_of_memory_is_the_drivers_error_and_does_not_stick(machine):
    machine.card.leave_free(PAGE)
    graph = record(machine.stream())
    with pytest.raises(Refused, match=r"\(2,"):
        machine.allocate(2 * PAGE, ORDERED)
    work(machine)
    assert (graph.pop(), graph.peak_used) == (False, 4 * MIB)


def test_sync_switch_lets_a_capture_evict_without_wrecking_it(machine):
    vbar = machine.vbar(2)
    fill(vbar), machine.leave_pages(0)
    graph = record(machine.stream())
    graph.pause(sync=True), graph.resume()
    with machine.capture():
        work(machine)
    assert vbar.loaded_size() == PAGE
    graph.pause(), graph.resume(sync=True)
    with machine.capture():
        work(machine, (2 * PAGE, MIB))
        assert vbar.loaded_size() == PAGE


def test_no_two_live_allocations_ever_overlap(machine):
    graph, live, most, depth = record(machine.stream()), {}, 0, 0
    for seed in [0, 1, 0, 2, 1, 0]:
        draw = random.Random(seed)
        for _ in range(300):
            choice = draw.random()
            if choice < 0.4 and len(live) < 20:
                size = draw.choice([1, 700, 4096, 100_000, MIB])
                live[machine.allocate(size, ORDERED)] = -(-size // 512) * 512
                assert all(a + live[a] <= b for a, b in pairwise(sorted(live)))
                most = max(most, sum(live.values()))
            elif choice < 0.8 and live:
                address = draw.choice(list(live))
                machine.free(address), live.pop(address)
            elif choice < 0.9 and depth < 4:
                depth += graph.push(draw.choice("ab")) is None
            elif depth:
                depth -= graph.pop() is not None
        while depth:
            depth -= graph.pop() is not None
        graph.pop(), graph.push()
    assert most == graph.peak_used <= graph.virtual_bytes <= graph.physical_bytes


def test_nothing_is_later_put_where_a_captured_graph_keeps_its_temporaries(machine):
    graph = record(machine.stream())
    graph.iterate("block"), work(machine), graph.iterate("block")
    with machine.capture() as stream, graph.use_stream(machine.stream(stream)):
        baked = work(machine, stream=stream)
        assert graph.iterate("block") is False
        assert work(machine, stream=stream) == baked
    graph.iterate(), graph.pop(), graph.push()
    for size in (MIB, 3 * MIB):  # a break, and alive while the graph replays
        address = machine.allocate(size, ORDERED)
        assert address + size <= min(baked) or address >= min(baked) + 4 * MIB
    assert (graph.peak_used, graph.physical_bytes) == (4 * MIB, 16 * MIB)
