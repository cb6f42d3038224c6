"""A written weight stays on the device while there is room, and nothing reads stale bytes."""

import copy
import io
import threading

import pytest
import torch

import aimdo
from support.models import MIB, input_for, plain_and_offloaded, stack

pytestmark = pytest.mark.usefixtures("no_gradients")


def write(*models):
    for model in models:
        for parameter in model.parameters():
            parameter.mul_(1.25).add_(0.001)


def written_pair(card):
    plain, model = plain_and_offloaded(stack(8), card, vram_limit=None)
    x = input_for(plain, card)
    model(x)
    write(plain, model)
    return plain, model, x


def test_resident_weight_makes_no_round_trip(card):
    plain, model, x = written_pair(card)
    before = aimdo.stats(model).uploaded_bytes
    for _ in range(3):
        write(plain, model)
        assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).uploaded_bytes == before


@pytest.mark.sim
def test_resident_weight_is_never_downloaded(card):
    plain, model, x = written_pair(card)
    before = card.info().injected_failures
    card.fail("download", times=1000)
    write(plain, model)
    assert torch.equal(model(x), plain(x))
    assert card.info().injected_failures == before


def saved(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return list(torch.load(io.BytesIO(file.getvalue())).values())


READERS = {
    "to the host": lambda model: [each.cpu() for each in model.parameters()],
    "state dict": lambda model: list(model.state_dict().values()),
    "saved": saved,
    "copied": lambda model: list(copy.deepcopy(model).parameters()),
    "restored": lambda model: list(aimdo.restore(model).parameters()),
    "moved": lambda model: list(model.cpu().parameters()),
}


@pytest.mark.parametrize("name", READERS)
def test_host_reads_what_was_written(card, name):
    plain, model, _ = written_pair(card)
    for read, expected in zip(READERS[name](model), plain.parameters(), strict=True):
        assert torch.equal(read.cpu(), expected.cpu())


def test_it_gives_way_and_streams_with_its_changes(card):
    plain, model, x = written_pair(card)
    limit = aimdo.stats(model).weight_bytes // 2
    aimdo.configure(vram_limit=limit)
    assert aimdo.stats().vram_bytes <= limit
    for _ in range(4):
        assert torch.equal(model(x), plain(x))
        write(plain, model)
    aimdo.configure(vram_limit=None)
    for _ in range(4):
        write(plain, model)
        assert torch.equal(model(x), plain(x))


@pytest.mark.allocates
def test_it_gives_way_to_a_tensor(card):
    plain, model, x = written_pair(card)
    expected = plain(x)
    aimdo.configure(headroom=0)
    with card.tensor(card.free_bytes() + 2 * MIB):
        assert aimdo.stats(model).evicted_bytes
    assert torch.equal(model(x), expected)


def test_another_thread_evicts_while_it_is_written(card):
    plain, model, x = written_pair(card)
    done, limit = threading.Event(), aimdo.stats(model).weight_bytes // 2

    def squeeze():
        while not done.wait(0.001):
            aimdo.configure(vram_limit=limit)
            aimdo.configure(vram_limit=None)

    (thread := threading.Thread(target=squeeze)).start()
    try:
        for _ in range(20):
            for each in (*plain.parameters(), *model.parameters()):
                each.add_(0.001)
            assert torch.equal(model(x), plain(x))
    finally:
        done.set()
        thread.join()


@pytest.mark.sim
def test_failure_to_write_back_loses_nothing(card):
    plain, model, x = written_pair(card)
    card.fail("download", times=1000)
    with pytest.raises(aimdo.AimdoError, match="write a weight back"):
        model[0].weight.tolist()
    aimdo.configure(vram_limit=aimdo.stats(model).weight_bytes // 2)
    card.fail(times=0)
    assert torch.equal(model(x), plain(x))
