"""Start-up, settings, totals, and the two limits."""

import ctypes
import gc
import importlib
import logging
import sys
import threading

import comfy_aimdo
import pytest
from comfy_aimdo import control, host_buffer, model_vbar, storage, vram_buffer
from comfy_aimdo import torch as aimdo_torch

import aimdo
from aimdo_comfyui import _disks
from aimdo_comfyui._disks import NVME, Disk
from support import wait_until

from .machine import MIB, ORDERED, PAGE, PER_THREAD, Refused, fill

WITH_LIB = ["control", "model_vbar", "host_buffer", "vram_buffer", "model_mmap"]


def test_every_module_imports_and_is_bound_on_the_package():
    for name in [*WITH_LIB, "malloc_graph", "storage", "torch", "_version"]:
        assert importlib.import_module(f"comfy_aimdo.{name}") is getattr(comfy_aimdo, name)
    version = comfy_aimdo._version
    assert (version.__version__, version.version) == ("0.6.2", "0.6.2")
    assert version.__version_tuple__ == version.version_tuple == (0, 6, 2)
    assert version.__commit_id__ == version.commit_id


def test_lib_follows_init_whenever_a_module_was_imported_and_reloading_is_harmless(machine):
    vbar = machine.vbar(1)
    fill(vbar)
    modules = [importlib.import_module(f"comfy_aimdo.{name}") for name in WITH_LIB]
    assert all(importlib.reload(module).lib is control.lib is not None for module in modules)
    assert model_vbar.vbars_analyze() == PAGE
    control.deinit()
    assert all(module.lib is None for module in modules)


def test_what_add_ons_call_on_lib(machine):
    vbar = machine.vbar(3)
    vbar.fault(vbar.base_addr + PAGE, 1)
    flags = (ctypes.c_uint8 * 3)()
    control.lib.vbar_get_residency(vbar._devctx, vbar._ptr, flags, 2)
    assert list(flags) == [0, 3, 0]
    vbar.set_watermark_limit(3 * PAGE)
    control.lib.vbars_reset_watermark_limits(vbar._devctx)
    vbar.free_memory(1e32)
    assert vbar.get_watermark() == 0
    assert aimdo.backend().name in control.lib._name


def test_before_init_and_after_deinit(machine, tmp_path):
    vbar, buffer = machine.vbar(1, lambda *_: None), vram_buffer.VRAMBuffer(MIB, machine.index)
    fill(vbar), buffer.get(1)
    for _ in range(2):
        control.deinit()
    assert "aimdo-pageout" not in [thread.name for thread in threading.enumerate()]
    assert (control.devctxs, control.get_total_vram_usage(), model_vbar.vbars_analyze()) == (
        [],
        0,
        0,
    )
    assert control.init_device(machine.index) is False
    assert (storage.fast_disk(tmp_path), aimdo_torch.get_torch_allocator()) == (None, None)
    control.analyze(), model_vbar.vbars_reset_watermark_limits(), host_buffer.cleanup_file_reader()
    for call in (
        control.get_simple_vram_headroom,
        lambda: control.set_simple_vram_headroom(0),
        lambda: machine.vbar(1),
    ):
        with pytest.raises(RuntimeError, match=r"call comfy_aimdo\.control\.init"):
            call()
    with pytest.raises(ValueError, match="out of range"):
        control.set_simple_vram_headroom(-1)
    vbar = buffer = None
    assert control.init()
    assert control.init_device(machine.index, MIB)
    assert fill(machine.vbar(1)) != [None]


def test_repeated_init_applies_the_headroom(machine):
    assert control.init(simple_vram_headroom=300 * MIB, nvml_pressure=True) is True
    assert control.init() is True
    assert control.get_simple_vram_headroom() == 300 * MIB
    control.set_simple_vram_headroom(2**60)
    assert fill(machine.vbar(1)) == [None]
    with pytest.raises(ValueError, match="out of range"):
        control.set_simple_vram_headroom(2**60 + 1)
    with pytest.raises(KeyError, match="metal"):
        control.init("metal")


def test_attaching(machine, caplog):
    handle = control.get_devctx(machine.index)
    assert handle
    assert control.devctxs == [handle]
    with pytest.raises(RuntimeError, match="device 63 is not attached"):
        control.get_devctx(63)
    assert control.init_device(machine.index) is False
    assert "attached already" in caplog.text
    assert control.devctxs == [handle]

    control.deinit(), control.init()
    for bad in [(0,), (0, 0, 0), (0, -1)]:
        with pytest.raises(ValueError, match="must be an index"):
            control.init_devices([bad])
    assert control.init_devices(iter([])) is False
    assert control.init_devices([machine.index, 63]) is False
    assert control.devctxs == []
    caplog.clear(), control.set_log_info()
    assert control.init_devices(index for index in [machine.index]) is True
    (line,) = caplog.messages
    assert "is active" in line
    assert machine.card.context.traits().name.decode() in line
    assert f"{machine.total_bytes / 2**30:.1f} GiB" in line


def test_log_levels_and_the_report(machine, caplog):
    vbar = machine.vbar(1)
    fill(vbar)
    levels = {"none": 0, "critical": 1, "error": 2, "warning": 3, "info": 4}
    for name, count in (levels | {"debug": 5, "verbose": 5, "vverbose": 5}).items():
        getattr(control, f"set_log_{name}")()
        assert sum(map(logging.getLogger("aimdo").isEnabledFor, range(10, 60, 10))) == count
    assert not hasattr(control, "set_log_detail")
    control.analyze()
    assert "32.0 MiB resident" in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}


def test_total_usage_counts_everything_and_returns(machine):
    control.deinit()
    earlier = machine.allocate(MIB)
    control.init(), control.init_device(machine.index)
    machine.free(earlier)
    assert control.get_total_vram_usage() == 0
    vbar, buffer = machine.vbar(1), vram_buffer.VRAMBuffer(PAGE, machine.index)
    fill(vbar), buffer.get(1)
    graph = control.record(machine.stream())
    machine.free(machine.allocate(MIB, ORDERED))
    graph.pop()
    ours = PAGE + buffer.size() + graph.physical_bytes
    with machine.allocation(3 * MIB), machine.allocation(5 * MIB, ORDERED):
        assert control.get_total_vram_usage() == ours + 8 * MIB
    del vbar, buffer, graph
    gc.collect()
    assert control.get_total_vram_usage() == 0


@pytest.mark.parametrize("ordered", [0, ORDERED, PER_THREAD])
def test_counted_limit_makes_room_for_each_kind_of_allocation_and_refuses_none(machine, ordered):
    machine.free(machine.allocate(4 * PAGE, ordered))  # a pool may keep it
    machine.leave_pages(3)
    vbar = machine.vbar(3)
    fill(vbar)
    with machine.allocation(PAGE, ordered):
        assert vbar.get_residency() == [1, 1, 0]
        with machine.allocation(3 * PAGE, ordered):
            assert vbar.loaded_size() == 0


def test_larger_headroom_bites_and_a_smaller_one_waits_for_prioritize(machine):
    vbar = machine.vbar(3)
    fill(vbar)
    machine.leave_pages(-1)
    assert fill(vbar, [0]) != [None]
    assert vbar.get_residency() == [1, 1, 0]
    machine.leave_pages(5)
    for _ in range(3):
        assert fill(vbar)[2] is None
    vbar.prioritize()
    assert None not in fill(vbar)


@pytest.mark.parametrize("extra_pages", [0, 1])
def test_measured_limit_keeps_256_mib_and_the_extra_free(machine, extra_pages):
    control.deinit(), control.init(simple_vram_headroom=0)
    control.init_device(machine.index, extra_pages * PAGE)
    machine.card.leave_free(
        max(256 * MIB, machine.card.context.limits.headroom) + 3 * PAGE + 8 * MIB
    )
    vbar = machine.vbar(5)
    fill(vbar)
    assert vbar.loaded_size() == (3 - extra_pages) * PAGE
    machine.card.take(PAGE)  # another process, while we are idle
    wait_until(lambda: vbar.loaded_size() <= (2 - extra_pages) * PAGE, seconds=10)
    assert vbar.loaded_size() == (2 - extra_pages) * PAGE


def test_memory_runs_out_only_when_nothing_is_left_to_evict(machine):
    machine.card.leave_free(256 * MIB + 3 * PAGE + 8 * MIB)
    vbar = machine.vbar(3)
    fill(vbar)
    vbar.fault(vbar.base_addr, 1)
    with machine.allocation(256 * MIB + PAGE):
        assert vbar.get_residency() == [3, 0, 0]
        with pytest.raises(Refused, match=r"\(2,"):
            machine.allocate(2 * PAGE)


@pytest.mark.fake_driver
def test_pressure_is_seen_under_expandable_segments(machine):
    machine.card.reset(), machine.card.use_allocator("expandable")
    machine.card.leave_free(256 * MIB + 2 * PAGE + 2 * MIB)
    vbar = machine.vbar(2)
    fill(vbar)
    with machine.card.tensor(4 * MIB):
        assert vbar.get_residency() == [1, 0]


def test_pluggable_allocator_exerts_pressure(machine):
    vbar = machine.vbar(2)
    fill(vbar), machine.leave_pages(0)
    allocate, free = (
        machine.card.library[f"aimdo_pluggable_{name}"] for name in ("allocate", "free")
    )
    allocate.restype, size = ctypes.c_void_p, ctypes.c_int64(MIB)
    address = allocate(size, machine.index, None)
    machine.tensor(address, MIB).fill_(7)
    assert (machine.read(address, MIB), vbar.loaded_size()) == (b"\7" * MIB, PAGE)
    free(ctypes.c_void_p(address), size, machine.index, None)
    assert control.get_total_vram_usage() == PAGE
    assert allocate(size, 63, None) is None


def test_fast_disk(machine, tmp_path):
    assert storage.fast_disk(tmp_path) in (
        (None, True, False) if sys.platform == "win32" else [None]
    )
    assert storage.fast_disk("//nowhere\0") is None
    fast, usb, sata = Disk(NVME, (4, 4)), Disk(7, None), Disk(11, None)
    assert all(_disks.are_fast([fast, Disk(NVME, link)]) for link in [(3, 4), (5, 2), (5, 4)])
    assert [_disks.are_fast([fast, slow]) for slow in (Disk(NVME, (4, 2)), sata)] == [False, False]
    assert (_disks.are_fast([fast, usb]), _disks.are_fast([])) == (None, None)
