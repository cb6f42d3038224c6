import ctypes
import threading

import pytest
import torch
from comfy_aimdo import host_buffer, malloc_graph, model_vbar, vram_buffer

from aimdo_core.device import pageouts

from .machine import MIB, ORDERED, PAGE, Refused, fill

SIZE = 2 * PAGE + 123
UPWARDS = [(0, PAGE), (PAGE, PAGE), (2 * PAGE, 123)]


class Cache:
    """State whose only copy is on the device."""

    def __init__(self, machine):
        self.machine, self.calls, self.saved, self.broken_at = machine, [], {}, None
        self.vbar = model_vbar.ModelVBAR(SIZE, machine.index, pageout_callback=self.save)
        self.signatures = fill(self.vbar)
        for index in range(3):
            self.page(index).fill_(index + 1)

    def page(self, index):
        return self.machine.tensor(self.vbar.base_addr + index * PAGE, 100)

    def save(self, offset, size):
        if offset == self.broken_at:
            raise OSError("the disk is full")
        announced = {at // PAGE for at, _ in self.calls}
        for index in {0, 1, 2} - announced:
            self.saved[index] = int(self.page(index).cpu().sum())
        self.calls.append((offset, size))
        return False


def by_fault(machine, pages):
    vbar = machine.vbar(pages)
    assert vbar.fault(vbar.base_addr, pages * PAGE)
    vbar.close()


def by_planner(machine, pages):
    graph = malloc_graph.record(machine.stream())
    try:
        machine.free(machine.allocate(pages * PAGE, ORDERED))
    finally:
        graph.abort()


DEMANDS = {
    "fault": by_fault,
    "buffer": lambda machine, pages: vram_buffer.VRAMBuffer(SIZE * 2, machine.index).get(
        pages * PAGE
    ),
    "allocation": lambda machine, pages: machine.free(machine.allocate(pages * PAGE)),
    "planner": by_planner,
}


@pytest.mark.parametrize("demand", DEMANDS)
def test_pressure_saves_each_page_once_going_down(machine, demand):
    cache = Cache(machine)
    machine.leave_pages(0)
    DEMANDS[demand](machine, 3)
    assert (cache.calls, cache.vbar.loaded_size()) == (UPWARDS[::-1], 0)
    assert cache.saved == {0: 100, 1: 200, 2: 300}


def test_order_of_the_other_evictions(machine):
    caches = [Cache(machine) for _ in range(4)]
    shed, lowered, unpinned, closed = (cache.vbar for cache in caches)
    assert shed.free_memory(1e32) == 3 * PAGE
    lowered.set_watermark(0)
    unpinned.fault(unpinned.base_addr, SIZE), unpinned.set_watermark(0)
    assert caches[2].calls == []
    unpinned.unpin(unpinned.base_addr, SIZE)
    closed.close()
    assert [cache.calls for cache in caches] == [UPWARDS[::-1], UPWARDS, UPWARDS, []]
    assert model_vbar.vbars_analyze() == 0


def test_allocations_take_pages_that_need_no_saving_first(machine):
    cache, weights = Cache(machine), machine.vbar(1)
    fill(weights), machine.leave_pages(0)
    with machine.allocation(PAGE):
        assert (cache.calls, weights.loaded_size()) == ([], 0)


@pytest.mark.parametrize("demand", [*DEMANDS, "free_memory"])
def test_failure_keeps_the_page_fails_the_demand_and_does_not_linger(machine, demand, caplog):
    cache = Cache(machine)
    cache.broken_at = PAGE
    machine.leave_pages(0)
    want = DEMANDS.get(demand, lambda machine, pages: cache.vbar.free_memory(pages * PAGE))
    allocates = demand in ("allocation", "planner")
    with pytest.raises(
        Refused if allocates else RuntimeError, match=r"\(999, 0\)" if allocates else "save"
    ):
        want(machine, 3)
    assert "the disk is full" in caplog.text
    assert cache.vbar.get_residency() == [1, 1, 0]
    assert fill(cache.vbar) == [*cache.signatures[:2], None]
    assert int(cache.page(1).sum()) == 200
    cache.broken_at = None
    want(machine, 3)
    assert cache.calls == UPWARDS[::-1]


@pytest.mark.parametrize("demand", DEMANDS)
def test_poll_in_the_middle_of_a_failure_does_not_make_it_linger(machine, demand, monkeypatch):
    cache, run = Cache(machine), pageouts.Pageouts.run

    def run_then_poll(self, **options):
        try:
            return run(self, **options)
        finally:
            machine.card.library.aimdo_device_poll(machine.card.context.handle)

    cache.broken_at = PAGE
    machine.leave_pages(0)
    monkeypatch.setattr(pageouts.Pageouts, "run", run_then_poll)
    with pytest.raises((Refused, RuntimeError)):
        DEMANDS[demand](machine, 3)
    assert fill(cache.vbar) == [*cache.signatures[:2], None]


def test_failure_in_set_watermark_and_unpin_still_drops_the_pins(machine):
    cache = Cache(machine)
    cache.broken_at, vbar = 0, cache.vbar
    with pytest.raises(RuntimeError, match="save"):
        vbar.set_watermark(0)
    vbar.fault(vbar.base_addr, SIZE), vbar.set_watermark(0)
    with pytest.raises(RuntimeError, match="save"):
        vbar.unpin(vbar.base_addr, SIZE)
    assert vbar.get_residency() == [1, 1, 1]


def test_callback_follows_queued_work_and_may_write_files_and_inference_tensors(machine, tmp_path):
    def save(offset, size):
        host_buffer.write_device_to_file(file, 0, MIB, 0, vbar.base_addr, machine.index)
        mirror.copy_(machine.tensor(vbar.base_addr, MIB))
        machine.free(machine.allocate(MIB))

    vbar, source = machine.vbar(1, save), tmp_path / "source"
    source.write_bytes(b"\3" * MIB)
    with (
        (tmp_path / "saved").open("wb") as file,
        source.open("rb") as values,
        torch.inference_mode(),
    ):
        mirror, staging = torch.empty(MIB, dtype=torch.uint8), host_buffer.HostBuffer(MIB)
        fill(vbar), machine.leave_pages(0)
        staging.read_file_slice(
            values, 0, MIB, 0, machine.slow_stream(), vbar.base_addr, machine.index
        )
        machine.allocate(PAGE)
    assert (tmp_path / "saved").read_bytes() == b"\3" * MIB
    assert mirror.eq(3).all()


@pytest.mark.sim
def test_allocation_does_not_wait_for_ever_for_a_callback(machine, monkeypatch, caplog):
    """The callback wants a lock that the allocating thread holds, as it may the GIL or torch's."""
    monkeypatch.setattr(pageouts, "PATIENCE_SECONDS", 0.05)
    lock, saved = threading.Lock(), []

    def save(offset, size):
        with lock:
            saved.append(ctypes.string_at(vbar.base_addr, 4))

    vbar = machine.vbar(1, save)
    fill(vbar), machine.tensor(vbar.base_addr, 4).fill_(1), machine.leave_pages(0)
    with lock:
        machine.allocate(PAGE)
        assert (vbar.loaded_size(), saved) == (PAGE, [])
    assert fill(vbar) == [None]  # but only once there is a copy to fall back on
    assert (vbar.loaded_size(), saved) == (0, [b"\1" * 4])
    vbar.prioritize()
    assert "gave up waiting" in caplog.text


def test_page_that_cannot_be_saved_during_a_capture_stays_in_reach(machine):
    cache = Cache(machine)
    with machine.capture():
        assert cache.vbar.free_memory(1e32) == 0
        assert (fill(cache.vbar), cache.calls) == (cache.signatures, [])


def test_larger_headroom_saves_at_once(machine):
    cache = Cache(machine)
    machine.leave_pages(-1)
    assert (cache.calls, cache.vbar.loaded_size()) == (UPWARDS[2:], 2 * PAGE)


@pytest.mark.sim
def test_idle_process_saves_pages_to_give_way_to_another(machine):
    saved = threading.Event()
    vbar = machine.vbar(1, lambda *_: saved.set())
    fill(vbar), machine.card.leave_free(MIB)
    assert saved.wait(10)
