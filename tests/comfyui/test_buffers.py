"""vram_buffer, host_buffer and model_mmap."""

import ctypes
import gc
import os
import random
import re
import sys
from pathlib import Path

import pytest
import torch
from comfy_aimdo import control, host_buffer
from comfy_aimdo.host_buffer import HostBuffer, read_file_to_device
from comfy_aimdo.model_mmap import ModelMMAP
from comfy_aimdo.torch import aimdo_to_tensor, hostbuf_to_tensor
from comfy_aimdo.vram_buffer import VRAMBuffer

import aimdo
from aimdo_core.base import background

from .machine import MIB, PAGE, fill

DATA = random.Random(0).randbytes(9 * MIB + 77)
LINUX = [(name, "linux") for name in ("sim", "cuda", "rocm")]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "模型 é.bin").write_bytes(DATA)
    return tmp_path / "模型 é.bin"


@pytest.fixture
def file(path):
    with path.open("rb") as file:
        yield file


def scratch(machine, size=10 * MIB):
    return VRAMBuffer(PAGE, machine.index).get(size)


def contents(buffer):
    return ctypes.string_at(buffer.get_raw_address(), buffer.size)


def resident_kib(address):
    """Of the mapping that starts there."""
    maps = Path("/proc/self/smaps").read_text()
    return int(re.search(rf"^{address:x}-.*?^Rss: +(\d+)", maps, re.DOTALL | re.MULTILINE)[1])


def test_vram_buffer_grows_in_place_at_the_expense_of_weights(machine):
    vbar, buffer = machine.vbar(2), VRAMBuffer(2 * PAGE + 1, machine.index)
    assert (buffer.device, buffer.max_size, buffer.size()) == (machine.index, 2 * PAGE + 1, 0)
    assert control.get_total_vram_usage() == 0
    fill(vbar), machine.leave_pages(0)
    aimdo_to_tensor(buffer.get(100), machine.device).fill_(4)
    assert (vbar.loaded_size(), buffer.size() >= 100) == (PAGE, True)
    assert buffer.get(PAGE, offset=50) == (buffer, buffer.base_addr + 50, PAGE)
    assert vbar.loaded_size() == 0
    machine.leave_pages(-1)
    assert machine.read(buffer.base_addr, PAGE + 50)[:100] == b"\4" * 100
    assert control.get_total_vram_usage() == buffer.size()
    for size, offset in [(3 * PAGE, 0), (1, 3 * PAGE), (-1, 0)]:
        with pytest.raises(RuntimeError):
            buffer.get(size, offset)
    with pytest.raises(RuntimeError, match="not attached"):
        VRAMBuffer(MIB, 63)


@pytest.mark.sim
def test_vram_buffer_out_of_memory_and_collection_with_work_queued(machine):
    buffer = VRAMBuffer(16 << 30, machine.index)
    machine.card.leave_free(PAGE)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):  # by which ComfyUI recovers
        buffer.get(2 * PAGE)
    aimdo_to_tensor(buffer.get(MIB), machine.device).fill_(2)
    seen = machine.read_later(buffer.base_addr, MIB, machine.slow_stream())
    del buffer
    gc.collect()
    assert (control.get_total_vram_usage(), seen()) == (0, b"\2" * MIB)


def test_host_buffer_grows_in_place_by_exact_sizes(machine):
    empty = HostBuffer(0, 0, 0)
    assert (empty.size, empty.get_raw_address(), len(hostbuf_to_tensor(empty))) == (0, 0, 0)
    buffer = HostBuffer(1000, 8 * MIB, 1 << 40)
    base = buffer.get_raw_address()
    assert (buffer.size, buffer.prewarm, base % 4096) == (1000, 8 * MIB, 0)
    hostbuf_to_tensor(buffer).fill_(1)
    assert buffer.extend(3 * MIB + 1, register=False) == base + 1000
    hostbuf_to_tensor(buffer)[1000:].fill_(2)
    assert buffer.extend(24) == base + 1001 + 3 * MIB
    assert buffer.extend(48, reallocate=True) == base + 1001 + 3 * MIB
    for size in (1 << 40, -1):
        with pytest.raises(RuntimeError, match="cannot gain"):
            buffer.extend(size)
    assert (buffer.size, contents(buffer)[:-48]) == (
        1049 + 3 * MIB,
        b"\1" * 1000 + b"\2" * (3 * MIB + 1),
    )
    buffer.truncate(1001)
    assert buffer.extend(5 * MIB) == base + 1001
    assert contents(buffer)[:1001] == b"\1" * 1000 + b"\2"
    with pytest.raises(RuntimeError, match="outside"):
        buffer.truncate(buffer.size + 1)
    buffer.truncate(0)
    assert (buffer.size, buffer.get_raw_address()) == (0, 0)


def test_tensor_keeps_its_host_buffer_alive(machine):
    tensor = hostbuf_to_tensor(HostBuffer(MIB))[1024:]
    tensor.untyped_storage().note = "ComfyUI's"
    gc.collect(), background.catch_up()
    assert tensor.fill_(1).sum() == MIB - 1024


@pytest.mark.sim(machines=LINUX)
def test_host_buffer_costs_only_the_ram_that_it_uses(machine):
    buffer = HostBuffer(0, 0, 1 << 40)
    base = buffer.extend(20 * MIB, register=False)
    assert resident_kib(base) == 20 << 10
    buffer.truncate(4 * MIB)
    assert resident_kib(base) == 4 << 10


def test_registrations_ours_and_the_callers(machine):
    buffer = HostBuffer(0, 0, 8 * MIB)
    ours, theirs = buffer.extend(MIB + 1024), buffer.extend(MIB, register=False)
    assert not machine.lock(ours, MIB + 1024)
    assert machine.lock(theirs, MIB)
    buffer.truncate(MIB + 1024)
    assert not machine.unlock(theirs)
    buffer.extend(MIB, register=False), buffer.truncate(MIB + 1024, do_unregister=False)
    buffer.unregister(0), buffer.register(4096, 8192)
    for call in (
        lambda: buffer.register(MIB, MIB),
        lambda: buffer.unregister(0),
        lambda: buffer.unregister(9 * MIB),
    ):
        with pytest.raises(RuntimeError):
            call()
    assert machine.lock(buffer.extend(MIB, register=False), MIB)
    buffer = call = None
    gc.collect(), background.catch_up()
    assert not machine.unlock(ours + 4096)
    assert not machine.unlock(theirs)


@pytest.mark.sim
def test_refused_registration_leaves_the_size_alone(machine):
    buffer = HostBuffer(4096, 0, MIB)
    machine.card.fail("lock_host")
    with pytest.raises(RuntimeError, match="page-lock"):
        buffer.extend(4096)
    assert buffer.extend(4096) == buffer.get_raw_address() + 4096


@pytest.mark.parametrize("cold", [True, False])
def test_read_file_slice(machine, path, file, cold):
    buffer, mapping = HostBuffer(0, 0, PAGE, cold), ModelMMAP(path)
    buffer.extend(MIB + 1024), buffer.extend(MIB, register=False), buffer.extend(8 * MIB)
    file.seek(5)
    buffer.read_file_slice(file, 3, 9 * MIB, offset=7, device=None)
    assert contents(buffer)[7:][: 9 * MIB] == DATA[3:][: 9 * MIB]
    assert file.read(4) == DATA[5:9] or sys.platform == "win32"
    for start, stream in enumerate([0, machine.slow_stream()]):
        there = scratch(machine)
        buffer.read_file_slice(
            mapping.get_file_handle(), start, 9 * MIB, 1, stream, there[1], machine.index
        )
        assert (
            contents(buffer)[1:][: 9 * MIB]
            == DATA[start:][: 9 * MIB]
            == machine.read(there[1], 9 * MIB)
        )
    buffer.read_file_slice(file, 1 << 40, 0)
    for arguments, fault in [
        ((1, len(DATA)), "ends before"),
        ((0, 2, buffer.size - 1), "outside"),
        ((0, 2, 0, 0, there[1], -1), "not attached"),
        ((-1, 2), "not a span"),
    ]:
        with pytest.raises(RuntimeError, match=fault):
            buffer.read_file_slice(file, *arguments)


def test_truncating_lets_a_queued_copy_finish(machine, file):
    buffer, there = HostBuffer(MIB), scratch(machine)
    buffer.read_file_slice(file, 0, MIB, 0, machine.slow_stream(), there[1], machine.index)
    buffer.truncate(0)
    assert machine.read(there[1], MIB) == DATA[:MIB]


def test_read_file_to_device_takes_its_turn_on_alternating_streams(machine, file):
    size, lanes, seen = 9 * MIB, [(machine.slow_stream(), scratch(machine)) for _ in range(2)], []
    for turn in range(10):  # more than the staging holds
        stream, (_, address, _) = lanes[turn % 2]
        read_file_to_device(file, turn, size, stream, address, machine.index, mark_cold=turn < 2)
        seen.append(machine.read_later(address, size, stream))
    assert all(read() == DATA[turn:][:size] for turn, read in enumerate(seen))
    assert 0 < aimdo.stats().pinned_host_bytes <= 64 * MIB
    host_buffer.cleanup_file_reader(), host_buffer.cleanup_file_reader()
    assert aimdo.stats().pinned_host_bytes == 0
    read_file_to_device(file, 0, 10, 0, address, machine.index)
    assert machine.read(address, 10) == DATA[:10]

    read_file_to_device(file, 0, 0, 0, address, machine.index)
    for arguments in [
        (file, 1, len(DATA), 0, address, machine.index),
        (file, 0, 1, 0, 0, machine.index),
        (file, 0, 1, 0, address, 63),
        (987654, 0, 1, 0, address, machine.index),
    ]:
        with pytest.raises(RuntimeError):
            read_file_to_device(*arguments)


def test_writers(machine, file, tmp_path):
    buffer, there, stream = (
        HostBuffer(2 * len(DATA)),
        scratch(machine, 2 * len(DATA)),
        machine.slow_stream(),
    )
    for at in (0, len(DATA)):
        buffer.read_file_slice(file, 0, len(DATA), at, stream, there[1] + at, machine.index)
    with (tmp_path / "out").open("wb") as out:
        host_buffer.write_device_to_file(out, 3, 2 * len(DATA), stream, there[1], machine.index)
        host_buffer.write_host_to_file(out, 0, 3, buffer.get_raw_address() + 5)
        host_buffer.write_host_to_file(out, 1 << 40, 0, 0)
        host_buffer.write_device_to_file(out, 1 << 40, 0, 0, 0, machine.index)
        assert (tmp_path / "out").read_bytes() == DATA[5:8] + 2 * DATA
    with pytest.raises(RuntimeError, match="writing failed"):
        host_buffer.write_host_to_file(file, 0, 3, buffer.get_raw_address())
    with pytest.raises(RuntimeError, match="writing failed"):
        host_buffer.write_device_to_file(file, 0, 3, 0, there[1], machine.index)


@pytest.mark.parametrize("form", [Path, str, os.fsencode])
def test_model_mmap(machine, path, form):
    mapping = ModelMMAP(form(path))
    assert mapping.state
    assert mapping in {mapping}
    for _ in range(2):
        assert ctypes.string_at(mapping.get(), len(DATA)) == DATA
        assert mapping.bounce() is True


@pytest.mark.sim(machines=LINUX)
def test_model_mmap_is_resident_only_between_reading_and_bouncing(machine, path):
    mapping = ModelMMAP(path)
    address, handle = mapping.get(), mapping.get_file_handle()
    assert resident_kib(address) == 0
    ctypes.string_at(address, len(DATA))
    assert resident_kib(address) > 9 << 10
    mapping.bounce()
    assert resident_kib(address) == 0
    del mapping
    assert path.name not in Path("/proc/self/maps").read_text()
    assert not Path(f"/proc/self/fd/{handle}").exists()


def test_model_mmap_refusals(machine, path, tmp_path):
    (tmp_path / "empty").touch()
    for name, fault in [("empty", "is empty"), ("absent", "is missing"), ("", "not a file")]:
        with pytest.raises(RuntimeError, match=fault):
            ModelMMAP(tmp_path / name)
    control.deinit()
    with pytest.raises(RuntimeError, match="not initialised"):
        ModelMMAP(path)


@pytest.mark.sim
def test_collecting_a_host_buffer_waits_for_the_device_only_once(machine):
    buffer = HostBuffer(0, 0, MIB)
    for _ in range(20):
        buffer.extend(4096)
    fences = machine.card.info().fences
    del buffer
    gc.collect(), background.catch_up()
    assert (machine.card.info().fences - fences, machine.card.info().locked_host_bytes) == (1, 0)
