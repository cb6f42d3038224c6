import copy
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import aimdo
from support import wait_until

MIB = 1 << 20
PAGE = 2 * MIB


def touch(vbar, pages):
    """Faults and unpins each page, and returns the signatures."""
    signatures = []
    for page in pages:
        with vbar.pinned(page * vbar.page_size, vbar.page_size) as signature:
            signatures.append(signature)
    return signatures


def test_addresses_cost_no_memory(card):
    vbar = aimdo.VBAR("64GiB")
    assert (vbar.size, vbar.watermark, vbar.device) == (64 << 30, 64 << 30, card.device)
    assert vbar.resident_bytes == aimdo.stats().vram_bytes == 0


def test_equal_signature_means_intact_contents(card):
    vbar = aimdo.VBAR(4 * PAGE)
    data = torch.randint(256, (PAGE,), dtype=torch.uint8, device=card.device)
    with vbar.pinned(100, PAGE) as first:
        vbar.tensor(100, PAGE).copy_(data)
    with vbar.pinned(100, PAGE) as second:
        assert first == second
        assert torch.equal(vbar.tensor(100, PAGE), data)
    assert vbar.resident_bytes == aimdo.stats().resident_bytes == 2 * PAGE


def test_signature_changes_when_a_neighbour_brings_a_page_back(card):
    vbar = aimdo.VBAR(4 * PAGE)
    with vbar.pinned(0, PAGE + 1) as before:
        pass
    aimdo.configure(vram_limit=PAGE)
    aimdo.configure(vram_limit=None)
    vbar.prioritize()
    touch(vbar, [1])
    with vbar.pinned(0, PAGE + 1) as after:
        assert after not in (None, before)


def test_oversized_range_settles_on_a_prefix_and_does_not_thrash(card):
    aimdo.configure(vram_limit=4 * PAGE)
    vbar = aimdo.VBAR(8 * PAGE)
    first = touch(vbar, range(8))
    assert [signature is not None for signature in first] == [True] * 4 + [False] * 4
    evicted = aimdo.stats().evicted_bytes
    for _ in range(5):
        assert touch(vbar, range(8)) == first
    assert (vbar.watermark, aimdo.stats().evicted_bytes) == (4 * PAGE, evicted)


def test_low_addresses_displace_high_ones(card):
    aimdo.configure(vram_limit=2 * PAGE)
    vbar = aimdo.VBAR(4 * PAGE)
    assert all(touch(vbar, [3, 2, 1, 0]))
    assert (vbar.watermark, vbar.resident_bytes) == (2 * PAGE, 2 * PAGE)


def test_rank_decides_who_gives_way(card):
    aimdo.configure(vram_limit=4 * PAGE)
    old = aimdo.VBAR(4 * PAGE)
    touch(old, range(4))
    new = aimdo.VBAR(3 * PAGE)
    touch(new, range(3))
    assert (old.resident_bytes, new.resident_bytes) == (PAGE, 3 * PAGE)
    assert touch(old, [1]) == [None]

    old.prioritize()
    touch(old, range(3))
    assert (old.resident_bytes, new.resident_bytes) == (3 * PAGE, PAGE)

    old.deprioritize()
    aimdo.configure(vram_limit=2 * PAGE)
    assert (old.resident_bytes, new.resident_bytes) == (PAGE, PAGE)


def test_pinned_page_survives_pressure_until_its_last_unpin(card):
    vbar = aimdo.VBAR(2 * PAGE)
    assert vbar.fault(PAGE, 8) == vbar.fault(PAGE, 8)
    vbar.tensor(PAGE, 8).fill_(7)
    aimdo.configure(vram_limit=0)
    vbar.unpin(PAGE, 8)
    assert vbar.tensor(PAGE, 8).tolist() == [7] * 8
    vbar.unpin(PAGE, 8)
    assert vbar.resident_bytes == 0


def test_hopeless_fault_evicts_nothing(card):
    aimdo.configure(vram_limit=4 * PAGE)
    other = aimdo.VBAR(4 * PAGE)
    touch(other, range(4))
    assert aimdo.VBAR(8 * PAGE).fault(0, 5 * PAGE) is None
    assert other.resident_bytes == 4 * PAGE


@pytest.mark.allocates
def test_watermark_falls_for_a_tensor_and_recovers_unprompted(card):
    vbar = aimdo.VBAR(64 * card.unit)
    pages = range(vbar.size // vbar.page_size)
    aimdo.configure(headroom=4 * card.unit)
    card.leave_free(80 * card.unit)
    assert all(touch(vbar, pages))
    with card.tensor(48 * card.unit):
        assert 20 * card.unit <= vbar.resident_bytes <= 28 * card.unit
        for _ in range(3):
            assert not all(touch(vbar, pages))
    for _ in range(3):
        touch(vbar, pages)
    assert vbar.resident_bytes == vbar.watermark == vbar.size


def test_idle_process_gives_way_to_another(card):
    vbar = aimdo.VBAR(32 * card.unit)
    touch(vbar, range(vbar.size // vbar.page_size))
    aimdo.configure(headroom=16 * card.unit)
    card.leave_free(4 * card.unit)
    wait_until(lambda: card.free_bytes() >= 16 * card.unit)
    assert 18 * card.unit <= vbar.resident_bytes <= 20 * card.unit


@pytest.mark.parametrize(
    ("offset", "size"),
    [(-1, 1), (0, 0), (0, -1), (PAGE, 1), (1, PAGE), (1 << 64, 1), (0, (1 << 64) + 1), (0.0, 1),
     ("0", 1), (0, None)],
)  # fmt: skip
def test_bad_range_is_refused(card, offset, size):
    vbar = aimdo.VBAR(PAGE)
    for method in (vbar.fault, vbar.unpin, vbar.tensor):
        with pytest.raises(aimdo.AimdoError, match=r"outside the VBAR|whole numbers"):
            method(offset, size)
    assert vbar.fault(np.int64(0), np.int32(PAGE))


@pytest.mark.parametrize("size", [0, -1, "lots", "-1GiB", None, 1 << 50, 1 << 70])
def test_bad_size_is_refused(card, size):
    with pytest.raises(aimdo.AimdoError, match="size"):
        aimdo.VBAR(size)


@pytest.mark.parametrize("device", [99, -1, "meta", "nonsense", 1.5])
def test_bad_device_is_refused(card, device):
    with pytest.raises(aimdo.AimdoError, match=r"device|GPU"):
        aimdo.VBAR(PAGE, device)


def test_unpinned_range_cannot_be_unpinned_or_viewed(card):
    vbar = aimdo.VBAR(2 * PAGE)
    vbar.fault(0, 1)
    for method in (vbar.unpin, vbar.tensor):
        with pytest.raises(aimdo.AimdoError, match="not pinned"):
            method(0, 2 * PAGE)
    vbar.unpin(0, 1)


def test_closed_vbar_raises(card):
    with aimdo.VBAR(PAGE) as vbar:
        vbar.fault(0, 1)
    vbar.close()
    assert vbar.resident_bytes == aimdo.stats().vram_bytes == 0
    for call in (
        lambda: vbar.fault(0, 1),
        lambda: vbar.unpin(0, 1),
        lambda: vbar.tensor(0, 1),
        lambda: vbar.address,
        vbar.prioritize,
        vbar.deprioritize,
    ):
        with pytest.raises(aimdo.AimdoError, match="closed"):
            call()


def test_vbar_cannot_be_copied(card):
    with pytest.raises(aimdo.AimdoError, match="copied"):
        copy.copy(aimdo.VBAR(PAGE))


def test_collection_frees_it_once_its_tensors_are_gone(card):
    vbar = aimdo.VBAR(PAGE)
    vbar.fault(0, 4)
    view = vbar.tensor(0, 4)[1:]
    del vbar
    gc.collect()
    assert aimdo.stats().vram_bytes == PAGE
    assert view.fill_(3).tolist() == [3, 3, 3]
    del view
    gc.collect()
    assert aimdo.stats().vram_bytes == 0


@pytest.mark.allocates
def test_threads_fault_while_another_allocates(card):
    aimdo.configure(headroom=4 * card.unit)
    torch.ones(1, dtype=torch.uint8, device=card.device).eq(1).all()  # loads the kernels
    card.leave_free(48 * card.unit)

    def fault_and_check(seed):
        chance, seen = random.Random(seed), {}
        vbar = aimdo.VBAR(32 * card.unit)
        for _ in range(400):
            if chance.random() < 0.05:
                vbar.prioritize()
            index = chance.randrange(32)
            with vbar.pinned(index * card.unit, card.unit) as signature:
                if signature:
                    view = vbar.tensor(index * card.unit, card.unit)[::4096]
                    if seen.get(index) == signature:
                        assert view.eq(seed + index).all()
                    view.fill_(seed + index)
                    seen[index] = signature
        return len(seen)

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(fault_and_check, seed) for seed in (0, 50, 100)]
        while not all(result.done() for result in results):
            with card.tensor(16 * card.unit):
                card.audit()
            card.context.runtime.empty_cache()
    assert all(result.result() for result in results)


@pytest.mark.sim
def test_eviction_waits_for_queued_reads(card):
    vbar = aimdo.VBAR(PAGE)
    stream = card.controls.aimdo_sim_create_stream()
    card.controls.aimdo_sim_delay_stream(stream, 100_000_000)
    read = torch.zeros(64, dtype=torch.uint8)
    with vbar.pinned(0, 64):
        vbar.tensor(0, 64).fill_(9)
        card.controls.aimdo_sim_download(read.data_ptr(), vbar.address, 64, stream)
    aimdo.configure(vram_limit=0)
    card.controls.aimdo_sim_wait_for_stream(stream)
    assert vbar.resident_bytes == 0
    assert read.eq(9).all()


@pytest.mark.sim
@pytest.mark.allocates
def test_nothing_is_evicted_during_a_capture(card):
    vbar = aimdo.VBAR(8 * PAGE)
    touch(vbar, range(8))
    fences = card.info().fences
    card.runtime.set_capturing(True)
    try:
        card.leave_free(0)
        with pytest.raises(torch.OutOfMemoryError), card.tensor(PAGE):
            pass
        assert (vbar.resident_bytes, card.info().fences) == (8 * PAGE, fences)
    finally:
        card.runtime.set_capturing(False)
    with card.tensor(PAGE):
        assert vbar.resident_bytes < 8 * PAGE


@pytest.mark.sim
def test_growth_that_is_evicted_again_backs_off(card):
    aimdo.configure(headroom=0)
    card.leave_free(16 * PAGE)
    vbar = aimdo.VBAR(16 * PAGE)
    evicted = []
    for _ in range(12):
        for _ in range(4):
            touch(vbar, range(16))
        with card.tensor(8 * PAGE):
            evicted.append(aimdo.stats().evicted_bytes)
    assert evicted[1] > evicted[0]
    assert evicted[-1] == evicted[5]


@pytest.mark.sim
def test_jitter_of_a_page_does_not_delay_a_large_recovery(card):
    """As under cudaMallocAsync, whose pool keeps growing and shrinking a little."""
    aimdo.configure(headroom=0)
    card.leave_free(24 * PAGE)
    vbar = aimdo.VBAR(32 * PAGE)

    def passes(count):
        for _ in range(count):
            touch(vbar, range(32))

    for _ in range(3):
        for _ in range(6):
            passes(3)
            with card.tensor(PAGE):
                pass
            card.runtime.empty_cache()
        with card.tensor(16 * PAGE):
            passes(2)
        card.runtime.empty_cache()
        passes(3)
        assert vbar.resident_bytes == 24 * PAGE
