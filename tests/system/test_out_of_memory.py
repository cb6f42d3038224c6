"""A full device raises torch's error, whoever finds it full. A lack of RAM does not."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo_core.memory.device_buffer import DeviceBuffer
from aimdo_core.memory.host_buffer import HostBuffer
from support import wait_until
from support.models import MIB, input_for, plain_and_offloaded, stack


def assert_torchs_and_ours(error):
    for each in (error, pickle.loads(pickle.dumps(error))):
        for kind in (torch.OutOfMemoryError, aimdo.ExhaustedError, MemoryError, RuntimeError):
            assert isinstance(each, kind)
        assert each.args == (str(error),)
    assert " out of memory." in str(error)


def test_weight_without_room(card):
    plain, model = plain_and_offloaded(stack(2, 4 * MIB), card, "16MiB")
    x = input_for(model, card)
    with aimdo.VBAR("16MiB") as vbar, vbar.pinned(0, 16 * MIB) as signature:
        assert signature is not None
        with pytest.raises(aimdo.ExhaustedError, match="no room") as caught:
            model(x)
    assert_torchs_and_ours(caught.value)
    del caught
    assert torch.equal(model(x), plain(x))


def test_our_error_does_not_widen_the_margin_that_is_kept_for_torch(card, monkeypatch):
    notes = []
    monkeypatch.setattr(card.context, "note_out_of_memory", lambda: notes.append(True))
    test_weight_without_room(card)
    assert not notes


@pytest.mark.sim
def test_buffer_without_room(card):
    buffer = DeviceBuffer(64 * MIB, card.context)
    card.leave_free(16 * MIB)
    with pytest.raises(aimdo.ExhaustedError, match="no room") as caught:
        buffer.grow(64 * MIB)
    assert_torchs_and_ours(caught.value)
    del caught


@pytest.mark.timeout(60, method="thread")
def test_tensor_without_room_while_another_thread_takes_back_what_is_evicted(card):
    card.leave_free(64 * card.unit)
    if hasattr(card, "delay_refusals"):
        card.delay_refusals(0.05)
    aimdo.configure(headroom=0)
    vbar, ended = aimdo.VBAR(4 * card.unit), threading.Event()

    def take_back():
        while not ended.wait(0.001):
            vbar.prioritize()
            with vbar.pinned(0, vbar.size):
                pass

    with ThreadPoolExecutor() as pool:
        taking = pool.submit(take_back)
        try:
            wait_until(lambda: vbar.resident_bytes)
            with pytest.raises(torch.OutOfMemoryError), card.tensor(80 * card.unit):
                pass
        finally:
            ended.set()
    taking.result()


def test_lack_of_ram_is_not_torchs_error(card):
    with pytest.raises(aimdo.ExhaustedError, match="host memory") as caught:
        HostBuffer(card.library, 1 << 60, 0).extend(1, locked=False)
    assert not isinstance(caught.value, torch.OutOfMemoryError)
