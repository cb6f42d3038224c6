"""Allocations overflow into RAM, by each driver's routes. tests/real_hip shares some of this."""

import ctypes
import os
import threading
from ctypes import addressof, byref, c_uint64

import aimdo
from aimdo_core.backend.native import Move, SpillInfo, Threads

from .hip_tensors import ExpandableTensor
from .rig import MIB, PAGE, Weights
from .scenario import Without, scenario

OUT_OF_MEMORY = 2
NATIVE, ASYNC = 0, 1
CARD = {"AIMDO_SIM_VRAM": "32MiB", "AIMDO_HEADROOM": "0"}
NO_PIECES, PAGES = "expandable_segments", "the system pages"


def begin_call(rig):
    assert rig.device.limits.spill  # which opens it, while no model runs
    rig.library.aimdo_spill_watch_thread(False)
    rig.library.aimdo_thread_set_in_call(True)


def spilled(rig):
    return rig.library.describe(SpillInfo, "spill_describe", rig.device.handle)


def allocate(rig, size, route):
    """None if it is out of memory."""
    address = c_uint64()
    code = rig.runtime.torch.torch_allocate(byref(address), size, route, None)
    assert code in (0, OUT_OF_MEMORY)
    return None if code else address.value


def free(rig, address, route):
    assert rig.runtime.torch.torch_free(address, route, None) == 0


def is_in_ram(rig, address):
    return bool(address and rig.library.aimdo_spill_is_in_ram(rig.device.handle, address))


def move(rig, source, destination, size):
    storage, other = (c_uint64 * 3)(source, 1, 2), (c_uint64 * 3)(destination, 3, 4)
    row = Move(addressof(storage), addressof(other), size, is_in_ram(rig, destination))
    rig.library.check(rig.library.move(rig.device.handle, byref(row), 1, byref(Threads()), 0))
    assert (list(storage), list(other)) == ([destination, 3, 4], [source, 1, 2])


def fill_card(rig):
    begin_call(rig)
    assert rig.controls.aimdo_sim_allocate_unseen(rig.info.capacity_bytes - rig.used_bytes) == 0


def said_only(rig, phrase):
    return [phrase in warning for warning in rig.warnings] == [True]


def check_tensor_moves_to_ram_and_back(rig, locked_offset=0):
    weights, stream = Weights(rig, count=2, streaming=False), rig.create_stream()
    assert weights.arrive_intact(stream=stream)
    first, second = weights.vbar.address, weights.vbar.address + PAGE
    rig.library.aimdo_spill_ask_for_ram(True)
    address = allocate(rig, MIB, NATIVE)
    move(rig, first, address, MIB)
    assert address > locked_offset
    assert ctypes.string_at(address - locked_offset, MIB) == weights.hosts[0].raw
    move(rig, address, second, MIB)
    seen = rig.queue_read(second, MIB, stream)
    rig.wait_for(stream)
    assert seen.raw == weights.hosts[0].raw
    free(rig, address, NATIVE)
    rig.library.aimdo_spill_trim(rig.device.handle)
    assert spilled(rig).locked_bytes == 0


@scenario(
    Without(
        "the address on the device",
        "allocator/overflow.c",
        "block->memory.on_device, request->size",
        "(uintptr_t)block->memory.address, request->size",
    ),
    vendor="cuda",
    options={"locked_offset": 1 << 50},
)
def test_tensor_moves_where_ram_has_another_address_on_the_device(rig):
    check_tensor_moves_to_ram_and_back(rig, rig.state.locked_offset)


@scenario(
    Without("coarse grain", "hip_host.c", "address, HIP_HOST_NON_COHERENT", "address, 0"),
    vendor="rocm",
)
def test_hip_gives_tensors_ram_on_which_atomics_work(rig):
    begin_call(rig)
    rig.library.aimdo_spill_ask_for_ram(True)
    address = allocate(rig, PAGE, NATIVE)
    assert rig.state.non_coherent_bytes == PAGE
    free(rig, address, NATIVE)
    check_tensor_moves_to_ram_and_back(rig)
    assert rig.state.non_coherent_bytes == 0


def check_cache_goes_first(rig):
    assert allocate(rig, 4 * MIB, NATIVE) is None
    address = allocate(rig, 4 * MIB, NATIVE)
    assert is_in_ram(rig, address)
    free(rig, address, NATIVE)


def check_pool_overflows_at_once(rig):
    address = allocate(rig, 4 * MIB, ASYNC)
    assert is_in_ram(rig, address)
    free(rig, address, ASYNC)
    assert (spilled(rig).lent_bytes, rig.state.pool_used_bytes) == (0, 0)


def check_block_is_reused_only_after_queued_work(rig):
    stream, address = rig.create_stream(), allocate(rig, 4 * MIB, ASYNC)
    ctypes.memset(address, 1, 1)
    rig.controls.aimdo_sim_delay_stream(stream, 50_000_000)
    seen = rig.queue_read(address, 1, stream)
    free(rig, address, ASYNC)
    assert allocate(rig, 4 * MIB, ASYNC) == address
    assert seen.raw == b"\1"
    free(rig, address, ASYNC)


def check_nothing_overflows_in_a_capture_or_outside_a_run(rig):
    before = spilled(rig).overflowed_bytes
    with rig.capture():
        assert [allocate(rig, 4 * MIB, NATIVE) for _ in range(2)] == [None, None]
    rig.library.aimdo_thread_set_in_call(False)
    assert [allocate(rig, 4 * MIB, route) for route in (NATIVE, NATIVE, ASYNC)] == [None] * 3
    assert spilled(rig).overflowed_bytes == before


@scenario(**CARD)
def test_full_card_overflows_while_a_model_runs(rig):
    """They share a process, since under Wine each takes seconds to start."""
    fill_card(rig)
    for check in (
        check_cache_goes_first,
        check_pool_overflows_at_once,
        check_block_is_reused_only_after_queued_work,
        check_nothing_overflows_in_a_capture_or_outside_a_run,
    ):
        begin_call(rig)
        check(rig)
        assert rig.controls.fake_thread_is_untouched(), check
    rig.library.aimdo_spill_trim(rig.device.handle)
    assert (spilled(rig).locked_bytes, rig.info.locked_host_bytes, rig.warnings) == (0, 0, [])

    begin_call(rig)
    rig.controls.aimdo_sim_limit_locks(MIB)
    assert allocate(rig, 4 * MIB, ASYNC) is None
    assert (spilled(rig).locked_bytes, spilled(rig).refusals) == (0, 1)


def check_pages_pass_between_tensors(rig, route, unit):
    """The card has room for 9 units. So the last tensor needs some of the first one's pages."""
    begin_call(rig)
    rig.library.aimdo_spill_watch_thread(True)
    rig.library.aimdo_spill_use_pages(unit)
    host, stream = ctypes.create_string_buffer(os.urandom(MIB), MIB), rig.create_stream()
    before, device = rig.used_bytes, rig.device.handle
    first, second = (allocate(rig, 4 * unit, route) for _ in range(2))
    free(rig, first, route)
    assert (allocate(rig, 4 * unit, route), rig.used_bytes) == (first, before + 8 * unit)
    free(rig, first, route)
    third = allocate(rig, 5 * unit, route)
    assert (third, rig.used_bytes) == (second + 4 * unit, before + 9 * unit)
    for address in range(second, third + 5 * unit, unit):
        rig.library.call("copy_pageable_to_device", device, host, MIB, address, stream)
        seen = rig.queue_read(address, MIB, stream)
        rig.wait_for(stream)
        assert seen.raw == host.raw
    free(rig, second, route)
    free(rig, third, route)
    rig.library.aimdo_spill_use_pages(0)
    rig.library.aimdo_spill_release_pages(device)
    assert rig.used_bytes == before


@scenario(AIMDO_SIM_VRAM="18MiB", AIMDO_HEADROOM="0", DEBUG_HIP_MEM_POOL_VMHEAP="1")
def test_pages_pass_between_tensors_and_then_back_to_the_driver(rig):
    for route in (NATIVE, ASYNC):
        check_pages_pass_between_tensors(rig, route, PAGE)
    assert (spilled(rig).overflowed_bytes, rig.warnings) == (0, [])


@scenario(
    Without("leaving them", "allocator/tensor_pages.c", "!hardware->shares_addresses", "1"),
    vendor="rocm",
    system="linux",
    options={"address_bytes": 72 * MIB},
    **CARD,
)
def test_pages_leave_torch_its_addresses_under_wsl(rig):
    rig.write_kernel_file("/proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2\n")
    begin_call(rig)
    rig.library.aimdo_spill_use_pages(PAGE)
    assert allocate(rig, 8 * MIB, NATIVE)
    assert allocate(rig, 4 * MIB, NATIVE)


@scenario(
    Without("RAM before the pool", "allocator/pressure.c", "&& may_avoid_pool &&", "&& 0 &&"),
    vendor="rocm",
    system="linux",
    DEBUG_HIP_MEM_POOL_VMHEAP="1",
    **CARD,
)
def test_pool_that_must_not_fail_is_not_tried(rig):
    """The card has room for the tensor, but not for the pool's chunks."""
    begin_call(rig)
    check_pool_overflows_at_once(rig)


@scenario(
    Without("seeing mappings", "cuda_hooks.c", "pressure_settle(current_ordinal());", ""),
    vendor="cuda",
    system="linux",
    options={"allocator": "expandable"},
    **CARD,
)
def test_expandable_pieces_go_to_ram_up_to_the_cards_size_for_each_tensor(rig):
    fill_card(rig)
    rig.library.aimdo_spill_watch_thread(True)
    for _ in range(2):
        ExpandableTensor(rig.runtime.torch, 20 * MIB)
    assert spilled(rig).piece_bytes == rig.state.host_page_bytes == 40 * MIB
    assert rig.warnings == []
    assert not rig.runtime.allocator.try_allocate(40 * MIB)
    assert rig.state.host_page_bytes == 72 * MIB
    rig.runtime.empty_cache()
    assert rig.state.host_page_bytes == 40 * MIB


@scenario(options={"allocator": "expandable"}, **CARD)
def test_driver_that_has_no_pieces_in_ram_says_so_once(rig):
    if (rig.runtime.vendor, os.name) == ("cuda", "posix"):
        rig.state.version = 12010
    fill_card(rig)
    for _ in range(3):
        assert not rig.runtime.allocator.try_allocate(PAGE)
        rig.device.report_fallbacks()
    assert said_only(rig, NO_PIECES)
    assert spilled(rig).overflowed_bytes == 0


@scenario(
    Without("asking first", "allocator/pressure.c", "tensor_room_secure(device, request)", "1"),
    system="windows",
    options={"budget_bytes": 16 * MIB},
    AIMDO_HEADROOM="0",
)
def test_windows_pages_only_if_nothing_can_be_locked(rig):
    begin_call(rig)
    assert not is_in_ram(rig, allocate(rig, 14 * MIB, NATIVE))
    check_cache_goes_first(rig)
    begin_call(rig)
    check_pool_overflows_at_once(rig)
    assert (rig.state.peak_spilled_bytes, rig.warnings) == (0, [])

    rig.controls.aimdo_sim_limit_locks(MIB)
    addresses = [allocate(rig, 8 * MIB, route) for route in (NATIVE, ASYNC)]
    assert all(each and not is_in_ram(rig, each) for each in addresses)
    assert (rig.state.peak_spilled_bytes, said_only(rig, PAGES)) == (14 * MIB, True)


@scenario(system="linux", options={"integrated": 1}, **CARD)
def test_integrated_gpu_has_nowhere_to_overflow_to(rig):
    fill_card(rig)
    assert [allocate(rig, 4 * MIB, route) for route in (NATIVE, NATIVE, ASYNC)] == [None] * 3
    rig.library.aimdo_spill_ask_for_ram(True)
    assert (allocate(rig, 4 * MIB, NATIVE), rig.info.locked_host_bytes) == (None, 0)


@scenario(system="linux")
def test_weights_are_unlocked_to_keep_to_pinned_limit(rig):
    aimdo.configure(pinned_limit=12 * MIB)
    weights = Weights(rig, pinned_limit=12 * MIB)
    assert weights.arrive_intact(3)
    assert weights.locked_bytes > 7 * MIB
    rig.library.call("spill_make_lockable", rig.device.handle, 8 * MIB)
    rig.library.aimdo_spill_ask_for_ram(True)
    assert is_in_ram(rig, allocate(rig, 8 * MIB, NATIVE))
    assert weights.arrive_intact(3)
    assert (weights.locked_bytes > MIB, rig.info.locked_host_bytes <= 12 * MIB) == (True, True)
    rig.library.aimdo_spill_ask_for_ram(True)
    assert allocate(rig, 6 * MIB, NATIVE) is None


@scenario(vendor="rocm")
def test_threads_that_sleep_or_are_gone_do_not_hold_up_a_move(rig):
    done = threading.Event()
    threads = [threading.Thread(target=done.wait), threading.Thread()]
    for thread in threads:
        thread.start()
    threads[1].join()
    ids = Threads((c_uint64 * 2)(*(each.native_id for each in threads)), 2)
    try:
        assert any(rig.library.await_sleep(byref(ids)) for _ in range(20))
    finally:
        done.set()
