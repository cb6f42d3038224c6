"""The ring and the prefetcher, under delays, wrong guesses, threads and driver failures."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import aimdo
from support.models import MIB, Runner, input_for, plain_and_offloaded, stack


@torch.no_grad()
def test_wrong_guesses_cost_only_time(card):
    plain, model = plain_and_offloaded(stack(24), card)
    x, chance = input_for(model, card), random.Random(0)
    for index in chance.choices(range(24), k=300):
        assert torch.equal(model[index](x), plain[index](x))
    assert aimdo.stats(model).uploaded_bytes < 1.3 * 300 * MIB


@torch.no_grad()
def test_order_with_repeats_is_learned(card):
    _, model = plain_and_offloaded(stack(24), card, "4MiB")
    x = input_for(model, card)
    order = [*range(24), *reversed(range(24))]
    for _ in range(4):
        before = aimdo.stats(model).uploaded_bytes
        for index in order:
            model[index](x)
    figures = aimdo.stats(model)
    # At each of the two turns, the last weight is still in the ring.
    assert figures.uploaded_bytes - before == 2 * (24 * MIB - figures.resident_bytes - MIB)


@torch.no_grad()
def test_prefetch_runs_on_into_the_next_call(card):
    aimdo.configure(vram_limit="8MiB")
    run = Runner(card, 32)
    streamed = run.step(3)
    used = 32 * MIB + 2 * streamed
    assert run.stats.uploaded_bytes == used + MIB
    card.library.aimdo_transfer_begin_call(card.context.handle)
    assert run.stats.uploaded_bytes == used + card.context.plan.ring_bytes


@pytest.mark.parametrize("limit", ["2MiB", "12MiB"])
def test_threads_share_a_model_while_the_limit_changes(card, limit):
    aimdo.configure(vram_limit=limit)
    run = Runner(card, 24)

    def steps():
        on_gpu = card.device.type != "cpu"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            run.step(12)

    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(steps) for _ in range(4)]
        while not all(result.done() for result in results):
            aimdo.configure(vram_limit="20MiB")
            run.step()
            aimdo.configure(vram_limit=limit)
            run.step()
    for result in results:
        result.result()


def test_exception_in_a_layer_leaves_no_lease(card):
    aimdo.configure(vram_limit="4MiB")
    run = Runner(card)
    for context in (torch.no_grad, torch.enable_grad):
        with context(), pytest.raises(RuntimeError, match="shapes"):
            run.model(run.x[:, :5])
        assert card.context.transfers().lease_count == 0
    run.step()


@pytest.mark.sim
def test_slow_bus_shows_as_stall_and_changes_nothing(card):
    aimdo.configure(vram_limit="8MiB")
    run = Runner(card)
    run.step(3)
    before = run.stats.stall_seconds
    card.delay_uploads(0.005)
    run.step(2)
    assert run.stats.stall_seconds - before > 0.1


@pytest.mark.sim
def test_steady_step_never_fences(card):
    run = Runner(card, 48)
    card.leave_free(56 * MIB)
    assert run.step(4) > 0
    fences = card.info().fences
    run.step(10)
    assert card.info().fences == fences


class SlowReader:
    """Reads weights on a stream that lags behind the host, as a busy GPU's does."""

    def __init__(self, card, delay_ns):
        self.library, self.controls = card.library, card.controls
        self.stream = self.controls.aimdo_sim_create_stream()
        self.controls.aimdo_sim_delay_stream(self.stream, delay_ns)
        self.reads = []

    def queue(self, layer):
        weight, library = layer.weight._weight, self.library
        weight.model.placer.place()
        self.reads.append((torch.zeros_like(weight.source.read()), weight.source.read().clone()))
        address = library.aimdo_weight_acquire(weight.segment.slot.handle, self.stream)
        self.controls.aimdo_sim_download(self.reads[-1][0].data_ptr(), address, MIB, self.stream)
        library.aimdo_weight_release(weight.segment.slot.handle, address, self.stream)

    def saw_the_values_of_its_time(self):
        self.controls.aimdo_sim_wait_for_stream(self.stream)
        return all(torch.equal(got, expected) for got, expected in self.reads)


@pytest.mark.sim
def test_ring_is_not_overwritten_under_a_slow_reader(card):
    aimdo.configure(vram_limit="4MiB")
    reader = SlowReader(card, 5_000_000)
    for layer in list(aimdo.offload(stack(12))) * 3:
        reader.queue(layer)
    assert reader.saw_the_values_of_its_time()


@pytest.mark.sim
@torch.no_grad()
def test_write_does_not_reach_back_to_a_queued_read(card):
    layer = aimdo.offload(stack(1))[0]
    reader = SlowReader(card, 50_000_000)
    for _ in range(3):
        layer.weight.copy_(2 * layer.weight.cpu())  # on the host, where no stream orders it
        reader.queue(layer)
    assert reader.saw_the_values_of_its_time()


@pytest.mark.sim
@pytest.mark.parametrize("call", ["create_page", "map_page", "enable_page"])
def test_weight_that_cannot_be_mapped_streams(card, caplog, call):
    run = Runner(card)
    card.fail(call, after=3, times=3)
    run.step(2)
    assert "would not map" in caplog.text
    assert run.step(2) == 0
