"""What each driver and system will page-lock, and how much."""

import ctypes
import os
import time
from pathlib import Path

from aimdo_core.backend.native import LockedBlock, WeightSpec
from aimdo_core.memory.file import File

from .rig import MIB, Weights
from .scenario import Without, scenario


def stream_in_passes(rig, weights, count):
    for _ in range(count):
        assert weights.arrive_intact()
        time.sleep(0.11)  # for which a reading of the system's figures serves
        rig.library.call("weights_settle", weights.table)


def torch_can_pin(rig):
    return rig.info.lock_limit_bytes - rig.info.locked_host_bytes


@scenario(
    Without("asking", "cuda_driver.c", "attribute(CU_ATTRIBUTE_READ_ONLY_LOCKS, id)", "1"),
    vendor="cuda",
    options={"locks_read_only": 0},
)
def test_driver_that_locks_no_files_is_not_asked_to_and_they_stream_from_copies(rig):
    path, content = Path(os.environ["FAKE_DRIVER_ROOT"], "weights"), os.urandom(8 * MIB)
    path.write_bytes(content)
    hosts = [ctypes.create_string_buffer(content[i * MIB :][:MIB], MIB) for i in range(8)]
    opened = File(rig.library, path)
    weights = Weights(rig, hosts=hosts, file=opened)
    stream_in_passes(rig, weights, 3)
    assert (weights.locked_bytes, rig.warnings) == (8 * MIB, [])
    assert weights.arrive_intact_in_a_graph()
    assert weights.locked_bytes == 8 * MIB


@scenario(
    Without("the mapping flag", "cuda_driver.c", " + CU_HOST_MAPPED", ""),
    vendor="cuda",
    options={"locked_offset": 1 << 50},
)
def test_kernels_are_given_the_devices_address_of_host_memory(rig):
    weights, library = Weights(rig, count=1), rig.library
    (host,) = weights.hosts
    spec = WeightSpec(ctypes.addressof(host), MIB, 0, embedding=1)
    table = library.create("weights_create", weights.vbar._handle, ctypes.byref(spec), 1)
    weight = library.aimdo_weights_at(table, 0)
    address = library.aimdo_weight_acquire_rows(weight, None)
    assert address > rig.state.locked_offset
    assert ctypes.string_at(address - rig.state.locked_offset, MIB) == host.raw
    library.call("weight_release", weight, address, None)
    library.call("weights_destroy", table)
    assert rig.info.locked_host_bytes == 0


@scenario(
    Without("hipHostMalloc", "hip_driver.c", "allocate_locked = true", "allocate_locked = false"),
    vendor="rocm",
)
def test_hip_is_asked_for_fresh_memory_and_registers_none(rig):
    block = LockedBlock()
    Weights(rig)  # for its limit
    rig.library.aimdo_locked_block_create(rig.device.handle, 8 * MIB, 0, ctypes.byref(block))
    assert rig.info.allocated_host_bytes == rig.info.locked_host_bytes == 8 * MIB
    assert rig.state.non_coherent_bytes == 0
    rig.library.call("locked_block_free", rig.device.handle, ctypes.byref(block))
    assert rig.info.locked_host_bytes == 0


@scenario(
    Without("the shared budget", "transfer/lock_limit.c", "!shared.allowed_bytes", "true"),
    system="windows",
)
def test_windows_budget_is_kept_with_no_refusal_and_followed_when_it_falls(rig):
    rig.controls.aimdo_sim_limit_locks(16 * MIB)
    weights = Weights(rig, count=24)
    stream_in_passes(rig, weights, 3)
    assert (rig.info.refused_locks, weights.locked_bytes > 5 * MIB) == (0, True)
    assert torch_can_pin(rig) >= 8 * MIB
    assert ["raising pinned_limit cannot help" in each for each in rig.warnings] == [True]

    rig.controls.aimdo_sim_limit_locks(9 * MIB)
    stream_in_passes(rig, weights, 1)
    assert torch_can_pin(rig) >= 4.5 * MIB
    rig.controls.aimdo_sim_limit_locks(64 * MIB)
    stream_in_passes(rig, weights, 2)
    assert (rig.info.refused_locks, weights.locked_bytes > 23 * MIB) == (0, True)


@scenario(
    Without("trying torchs share", "transfer/unlocking.c", "try_share(set->transfer);", ""),
    system="linux",
)
def test_limit_is_found_under_wsl_even_if_the_weights_fit_just_below_it(rig):
    rig.write_kernel_file("/proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2\n")
    rig.controls.aimdo_sim_limit_locks(64 * MIB)
    small = Weights(rig, count=16)
    stream_in_passes(rig, small, 3)
    assert (rig.info.refused_locks, small.locked_bytes > 15 * MIB) == (0, True)
    stream_in_passes(rig, Weights(rig, count=44), 3)
    assert (rig.info.refused_locks, torch_can_pin(rig) >= 32 * MIB) == (1, True)
