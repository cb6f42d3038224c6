"""A change to a model costs in proportion to the change. These drive the engine directly."""

import gc
import itertools
import os
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo_core.device.device import lock
from aimdo_core.engine.model import Model
from aimdo_core.engine.segments import Segments
from aimdo_core.sources.ram import Ram
from aimdo_core.torch_compat.plain_tensors import bytes_of, storage_at
from aimdo_core.weights.leasing import abandon_operation, lease_all
from aimdo_core.weights.weight import Weight
from support import wait_until
from support.models import MIB

KIB = 1024
NOISE = torch.randint(256, (13 * MIB,), dtype=torch.uint8, generator=torch.Generator())


@pytest.fixture(autouse=True)
def no_bare_pins(card, monkeypatch):
    """So that every lease takes the core's general way."""
    monkeypatch.setattr(card.library, "pin_weight", None)


class Bench:
    """A model of bare weights. Each pass checks every byte of them."""

    def __init__(self, card, count=16, size=MIB):
        self.card, self.model, self.weights = card, Model(card.context), {}
        self.serials = itertools.count()
        self.page_bytes = card.context.granularity
        for index in range(count):
            self.set(index, size)

    def set(self, name, size=MIB):
        start = next(self.serials)
        source = Ram(NOISE[start : start + size].clone())
        self.weights[name] = Weight(self.model, str(name), source)

    def lease(self, weight):
        return lease_all([weight])[weight]

    def read(self, weight, lease):
        return bytes_of(storage_at(lease.address, weight.size, self.card.device)).clone()

    def check(self, weight):
        lease = self.lease(weight)
        got = self.read(weight, lease)
        lease.release()
        assert torch.equal(got.cpu().view(torch.int64), weight.source.read().view(torch.int64))

    def step(self, count=1):
        """Returns the bytes that the last pass uploaded."""
        for _ in range(count):
            before = self.uploaded_bytes
            try:
                self.model.enter_call(1)
                for weight in list(self.weights.values()):
                    self.check(weight)
                    if self.model.segments.learning:
                        weight.note_work(1)
            finally:
                self.model.leave_call()
        return self.uploaded_bytes - before

    def write(self, name, begin, end):
        segment = self.weights[name].segment
        with self.model.lock:
            self.model.invalidate(segment, begin, end)
            segment.source.host[begin:end] += 1
            self.model.invalidate(segment, begin, end)

    def copy_source(self, name):
        segment = self.weights[name].segment
        with self.model.lock:
            self.model.change_source(segment, Ram(segment.source.host.clone()))

    @property
    def uploaded_bytes(self):
        return self.model.figures()["uploaded_bytes"]

    @property
    def pinned_bytes(self):
        return self.model.placement.transfers().pinned_host_bytes

    def streaming(self):
        resident = self.model.dense.resident_segments()
        return [name for name, each in self.weights.items() if each.segment not in resident]


def test_replaced_weight_is_all_that_is_uploaded(card):
    bench = Bench(card, 8)
    bench.step()
    for index in range(24):
        bench.set(index % 8)
        assert bench.step() == MIB
    assert (bench.step(), aimdo.stats().vram_bytes) == (0, 8 * MIB)


def test_added_and_resized_weights_are_all_that_is_uploaded(card):
    bench = Bench(card, 8)
    bench.step()
    for index in range(8):
        bench.set(f"adapter {index}", 64 * KIB)
    assert bench.step() == 512 * KIB
    bench.set(3, 5 * MIB)
    assert bench.step() == 5 * MIB
    assert bench.step(3) == 0


@pytest.mark.parametrize("how", ["removed", "collected"])
def test_weights_that_go_free_their_memory_with_no_pass_and_the_others_stay(card, how):
    bench = Bench(card, 6, 4 * MIB)
    bench.step()
    hosts = [weakref.ref(bench.weights[index].source) for index in (1, 4)]
    for index in (1, 4):
        if how == "removed":
            bench.weights[index].remove()
        del bench.weights[index]
    wait_until(lambda: aimdo.stats().vram_bytes == 16 * MIB)
    assert [host() for host in hosts] == [None, None]
    assert (bench.step(), bench.model.figures()["evicted_bytes"]) == (0, 0)


def test_streaming_model_keeps_its_spread_and_its_page_locks(card):
    aimdo.configure(vram_limit="16MiB")
    bench = Bench(card, 24)
    usual = bench.step(5)
    streaming, pinned = bench.streaming(), bench.pinned_bytes
    staying = [name for name in bench.weights if name not in streaming]
    before = bench.uploaded_bytes
    for name in (*staying[:3], streaming[0]):
        bench.set(name)
    aimdo.stats()
    assert bench.pinned_bytes >= pinned - MIB > 0
    assert bench.step(6) == usual
    assert bench.streaming() == streaming
    assert bench.uploaded_bytes - before <= 6 * usual + 3 * MIB + card.context.plan.ring_bytes


def test_weights_added_to_a_streaming_model_come_to_be_spread(card):
    aimdo.configure(vram_limit="20MiB")
    bench = Bench(card, 16)
    bench.step(2)
    for index in range(16, 32):
        bench.set(index)
    bench.step(6)
    early = sum(name < 16 for name in bench.streaming())
    assert abs(2 * early - len(bench.streaming())) <= 2


def test_room_that_deletions_leave_ends_the_streaming(card):
    aimdo.configure(vram_limit="12MiB")
    bench = Bench(card, 24)
    assert bench.step(3) > 0
    by_offset = sorted(bench.weights, key=lambda name: bench.weights[name].segment.offset)
    for name in by_offset[::2]:  # half of each page
        del bench.weights[name]
    aimdo.stats()
    assert bench.step(7) == 0
    assert aimdo.stats().vram_bytes == 12 * MIB


def test_endless_changes_take_bounded_room_and_uploads(card):
    chance, changed_bytes = random.Random(1), 0
    bench = Bench(card, 8, 256 * KIB)
    bench.step()
    for _ in range(100):
        size = chance.choice([8, 64, 300, 2100]) * KIB + 8 * chance.randrange(99)
        bench.set(chance.randrange(12), size)
        changed_bytes += size
        bench.weights.pop(chance.randrange(48), None)
        bench.step()
        figures = aimdo.stats()
        assert figures.vram_bytes <= 3 * figures.weight_bytes + 2 * bench.page_bytes
    assert bench.uploaded_bytes <= 1.5 * changed_bytes
    assert len(bench.model.placement.list_resident()) <= 16
    assert bench.step(2) == 0


def test_model_may_outgrow_its_addresses(card):
    bench = Bench(card, 2, 12 * MIB)
    bench.step()
    first = bench.model.placement.capacity
    for index in range(2, 8):
        bench.set(index, 12 * MIB)
        bench.check(bench.weights[index])
    assert bench.model.placement.capacity > first
    assert bench.step(2) == 0


def test_same_bytes_in_another_source_stay_on_the_device(card):
    bench = Bench(card, 4)
    bench.step()
    old = weakref.ref(bench.weights[2].source)
    bench.copy_source(2)
    assert (old(), bench.step()) == (None, 0)
    bench.write(2, 0, 8)
    assert bench.step() == 4 * KIB


def test_write_uploads_about_what_it_wrote(card):
    bench = Bench(card, 2, 4 * MIB - 8)
    bench.step()
    for begin in (0, 1000 * KIB + 1, 4 * MIB - 108):
        bench.write(1, begin, begin + 100)
    assert aimdo.stats().resident_bytes == aimdo.stats().weight_bytes
    assert (bench.step(), bench.step()) == (12 * KIB - 8, 0)


def test_written_weight_that_is_evicted_comes_back_whole(card):
    bench = Bench(card, 2, 2 * MIB)
    bench.step()
    bench.write(1, 0, 8)
    aimdo.configure(headroom=card.context.total_bytes)
    aimdo.configure(headroom=None)
    assert bench.step(3) == 0


def test_write_through_a_shared_tensor_is_not_hidden_by_a_new_source(card):
    bench = Bench(card, 2)
    bench.step()
    bench.weights[0].source.host[-1] += 1
    bench.copy_source(0)
    assert bench.step() == MIB


@pytest.mark.parametrize("limit", [None, "6MiB"], ids=["resident", "streaming"])
def test_writes_between_passes_outdo_what_was_prefetched(card, limit):
    aimdo.configure(vram_limit=limit)
    bench = Bench(card, 12, MIB // 2 if limit is None else MIB)
    bench.step(3)
    for turn in range(4):
        for name in bench.weights:
            bench.write(name, turn * 9000, turn * 9000 + 5000)
        bench.step(turn % 3 + 1)


def queue_slow_read(card, address, size):
    """Returns what waits for it, and gives the bytes."""
    if card.device.type == "cpu" or os.getenv("FAKE_DRIVER"):
        got, stream = torch.empty(size, dtype=torch.uint8), card.controls.aimdo_sim_create_stream()
        card.controls.aimdo_sim_delay_stream(stream, 100_000_000)
        card.controls.aimdo_sim_download(got.data_ptr(), address, size, stream)
        return lambda: card.controls.aimdo_sim_wait_for_stream(stream) or got
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        got = torch.empty(size, dtype=torch.uint8, device=card.device)
        torch.cuda._sleep(200_000_000)
        got.copy_(bytes_of(storage_at(address, size, card.device)))
    return lambda: torch.cuda.synchronize() or got.cpu()


@pytest.mark.parametrize("change", ["write", "replace"])
def test_queued_read_on_another_stream_sees_the_old_bytes(card, change):
    bench = Bench(card, 4, MIB // 2)  # in one page, so that none is freed
    bench.step()
    expected, lease = bench.weights[1].source.host.clone(), bench.lease(bench.weights[1])
    address, finish = lease.address, queue_slow_read(card, lease.address, MIB // 2)
    lease.release()
    del lease
    if change == "write":
        bench.write(1, 0, 8)
    else:
        bench.set(1, MIB // 2)
    bench.step()
    assert torch.equal(finish(), expected)
    lease = bench.lease(bench.weights[1])
    lease.release()
    assert lease.address == address


def test_home_is_not_given_away_while_it_is_leased(card):
    bench = Bench(card, 4, 3 * MIB)
    bench.step()
    old = bench.weights[1]
    lease = bench.lease(old)
    old.remove()
    bench.set(1, 3 * MIB)
    assert bench.step() == 3 * MIB
    assert torch.equal(bench.read(old, lease).cpu(), old.source.host)
    lease.release()


@pytest.mark.sim
@pytest.mark.parametrize("change", ["write", "source", "replace", "remove"])
def test_run_of_changes_waits_for_the_device_only_a_few_times(card, change, monkeypatch):
    bench = Bench(card, 256, 128 * KIB)
    bench.step()
    listings, segments = [], Segments.in_order
    monkeypatch.setattr(Segments, "in_order", lambda self: listings.append(1) or segments(self))
    fences, sources = card.info().fences, weakref.WeakSet()
    for name in list(bench.weights):
        sources.add(bench.weights[name].source)
        if change == "write":
            bench.write(name, 0, 8)
        elif change == "source":
            bench.copy_source(name)
        elif change == "replace":
            bench.check(bench.weights[name])  # as a cast does
            bench.set(name, 64 * KIB)
        else:
            bench.weights.pop(name).remove()
        assert change in ("write", "remove") or len(sources) <= 3
    bench.step()
    assert card.info().fences - fences <= (1 if change in ("write", "source") else 16)
    assert len(listings) <= 12


def test_threads_read_while_another_changes_their_neighbours(card):
    aimdo.configure(vram_limit="12MiB")
    bench, chance = Bench(card, 16, MIB // 2), random.Random(2)
    steady, finished = [bench.weights[index] for index in range(8)], threading.Event()

    def read():
        while not finished.is_set():
            for weight in steady:
                bench.check(weight)

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for _ in range(40):
                name = chance.randrange(8, 16)
                bench.set(name, chance.choice([64, 512, 2560]) * KIB)
                bench.check(bench.weights[name])
                bench.write(name, 100, 9000)
                bench.check(bench.weights[name])
                bench.copy_source(name - 8)
        finally:
            finished.set()
    for reader in readers:
        reader.result()
    bench.step(2)


@pytest.mark.parametrize("change", ["write", "source", "remove", "replace"])
def test_ctrl_c_at_any_point_of_a_change_leaves_a_model_that_works(card, change):
    def attempt():
        if change == "write":
            bench.write(1, 0, 8)
        elif change == "source":
            bench.copy_source(1)
        else:
            old = bench.weights.pop(1)
            if change == "remove":
                old.remove()
                return
            del old
            bench.set(1, 8 * KIB)
            bench.check(bench.weights[1])

    def profile(frame, event, argument):
        possible = event in ("call", "return") and not frame.f_code.co_flags & 0x20
        # Python discards what a finaliser raises.
        ours = "aimdo_core" in frame.f_code.co_filename and frame.f_code.co_name != "_enqueue"
        if ours and possible and next(events) == 0:
            raise KeyboardInterrupt

    bench = Bench(card, 3, 8 * KIB)
    for count in itertools.count():
        bench.set(1, 8 * KIB)
        bench.step()
        events = itertools.count(count, -1)
        sys.setprofile(profile)
        try:
            attempt()
            break
        except KeyboardInterrupt:
            abandon_operation(card.context)
        finally:
            sys.setprofile(None)
        for name in bench.weights:
            bench.write(name, 8, 16)
        bench.step()
        assert not lock._is_owned()
    assert count > 10


def test_model_is_freed_without_the_collector(card):
    aimdo.configure(vram_limit="8MiB")
    gc.collect()
    gc.disable()
    try:
        bench = Bench(card, 12)
        bench.step(3)
        bench.set(0)
        bench.step()
        model, source = weakref.ref(bench.model), weakref.ref(bench.weights[5].source)
        del bench
        card.check_clean()
        assert (model(), source()) == (None, None)
    finally:
        gc.enable()


def test_pass_does_not_wait_for_a_models_lock(card):
    bench = Bench(card, 2)
    with ThreadPoolExecutor(1) as pool, bench.model.lock:
        assert pool.submit(bench.step).result(20) == 2 * MIB


@pytest.mark.sim
def test_slow_upload_past_the_ring_stops_no_lease(card):
    bench = Bench(card, 4, 4 * MIB)
    bench.step()
    lease = bench.lease(bench.weights[0])
    card.delay_uploads(0.1)
    calls = card.info().call_count
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(bench.weights[0].source.upload, card.context, lease.address)
        wait_until(lambda: card.info().call_count > calls + 6)
        bench.check(bench.weights[1])
        overtaken = not slow.done()
        card.delay_uploads(0)
    slow.result()
    lease.release()
    assert overtaken


@pytest.mark.no_fake_driver
def test_all_this_holds_without_virtual_memory():
    chosen = "replaced or resized or go_free or endless or queued or leased or threads or run_of"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    variables = os.environ | {"AIMDO_VIRTUAL_MEMORY": "0", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout
