"""Each way in which HIP differs from CUDA, and each of its known bugs."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import aimdo
from aimdo_core.device import neighbours

from .hip_calls import BLOCKING
from .rig import GIB, MIB, PAGE, Weights, refusal
from .scenario import Without, scenario

HIP_6 = {"version": 60342134}
# The fake takes page-locking to end a capture on versions that nobody has seen do otherwise.
NEVER_RUN = {"version": 71700000}
# For tests that map a great deal.
RDNA_3 = {"gfx": 0x1100, "lossy_ns": 0}

# ---- Finding the runtime ----


@scenario(
    Without(
        "torch's copy", "hip_driver.c", 'os_library_behind(TORCH_LIBRARY, "hipMalloc")', "NULL"
    ),
    vendor="rocm",
)
def test_binds_to_the_copy_that_torch_uses(rig):
    assert Path(os.fsdecode(rig.device.traits().runtime_path)).samefile(rig.controls._name)


@scenario(
    Without("ROCm 7 first", "hip_driver.c", "*name && !library", "*name"),
    vendor="rocm",
    options={"rocm_libraries": ["decoy_6", "driver_7"]},
)
def test_prefers_rocm_7_names_to_legacy_ones(rig):
    assert "7" in Path(os.fsdecode(rig.device.traits().runtime_path)).name


@scenario(
    Without(
        "R0600 only",
        "hip_driver.c",
        "    if (missing) return TOO_OLD;",
        "if (missing) hip.hipGetDevicePropertiesR0600 = (int (*)(hip_properties *, int))"
        'os_symbol(library, "hipGetDeviceProperties");',
    ),
    vendor="rocm",
    options={"rocm_libraries": ["driver_5"]},
)
def test_never_falls_back_to_the_old_properties(rig):
    with refusal(r"older than ROCm 6\.2; update torch"):
        aimdo.VBAR(PAGE)


@scenario(
    Without("attribute 16", "hip_api.h", "INTEGRATED = 16", "INTEGRATED = 18"),
    vendor="rocm",
    options=[{"integrated": 0}, {"integrated": 1}],
)
def test_knows_an_integrated_gpu(rig):
    assert rig.device.traits().integrated == rig.state.integrated


@scenario(
    Without("the PCI address", "hip_driver.c", ".locate = locate,", ""),
    vendor="rocm",
    system="linux",
)
def test_gpus_with_the_same_uuid_are_not_taken_for_one(rig):
    rig.runtime.shared_name = uuid = f"XX-{os.getpid()}"
    assert rig.device
    (table,) = Path("/dev/shm").glob(f"{neighbours.table_name(uuid)}-*")
    table.unlink()
    assert "0000:C3:00.0" in table.name


# ---- Threads and errors ----


@scenario(
    Without("clearing errors", "hip_api.h", "hip.hipGetLastError();", ";"),
    vendor="rocm",
)
def test_failures_that_we_handle_never_reach_torch(rig):
    vbar = aimdo.VBAR(PAGE)
    rig.fail("create_page", code=2)
    assert rig.fill(vbar) == PAGE
    assert rig.controls.hipGetLastError() == 0


@scenario(
    Without(
        "clearing in hooks",
        "hip_hooks.c",
        "cleared(pending->call(pending))",
        "pending->call(pending)",
    ),
    vendor="rocm",
    options=[{"allocator": name} for name in ("native", "async", "expandable")],
)
def test_allocation_that_a_hook_retries_leaves_no_error(rig):
    vbar = aimdo.VBAR(PAGE)
    rig.fill(vbar)
    rig.fail("create_page", code=2)
    assert rig.runtime.allocator.try_allocate(PAGE)
    assert (rig.info.injected_failures, vbar.resident_bytes) == (1, 0)
    assert rig.controls.hipGetLastError() == 0


@scenario(
    Without("setting the device", "hip_driver.c", "cleared(hip.hipSetDevice(device->ordinal))", ""),
    Without("restoring the device", "hip_driver.c", "cleared(hip.hipSetDevice(previous))", ""),
    vendor="rocm",
)
def test_every_thread_uses_our_device_and_keeps_its_own(rig):
    def work():
        assert Weights(rig).arrive_intact()  # through our workers too
        rig.check_no_misuse()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


# ---- Mappings ----


@scenario(
    Without("remapping", "linux/addresses.c", "os_decommit((void *)address, size);", ""),
    vendor="rocm",
    system="linux",
)
def test_eviction_frees_memory_while_its_addresses_stay_reserved(rig):
    vbar = aimdo.VBAR(32 * MIB)
    assert rig.fill(vbar) == rig.info.used_bytes == 32 * MIB
    rig.evict(vbar)
    assert rig.info.used_bytes == 0


@scenario(
    Without(
        "uniform mappings",
        "residency/page.c",
        ", vbar->page_bytes",
        ", least(vbar->page_bytes, round_up(vbar->size - index * vbar->page_bytes, 2 << 20))",
    ),
    vendor="rocm",
    options=RDNA_3,
)
def test_last_page_is_as_large_as_the_others(rig):
    vbar = aimdo.VBAR(256 * MIB + 1)
    assert vbar.page_size > PAGE
    assert vbar.fault(0, 1)
    assert vbar.fault(256 * MIB, 1)


def check_silent_failure_is_undone(rig):
    vbar = aimdo.VBAR(PAGE)
    rig.fail("map_page")
    assert rig.fill(vbar) == PAGE
    vbar.close()
    assert rig.info.used_bytes == 0


@scenario(
    Without(
        "accepting an absent mapping", "hip_pages.c", "spans_find(&failed_maps, address, 1)", "0"
    ),
    vendor="rocm",
)
def test_mapping_that_fails_in_silence_is_undone_and_tried_again(rig):
    check_silent_failure_is_undone(rig)


# On Windows, HIP 6 maps nothing.
@scenario(
    Without("looking before unmapping", "hip_pages.c", "hip.version < HIP_RELEASE(7, 0)", "0"),
    vendor="rocm",
    system="linux",
    options=HIP_6,
)
def test_mapping_that_fails_in_silence_does_not_crash_hip_6(rig):
    check_silent_failure_is_undone(rig)


@scenario(
    Without("believing a failed unmap", "hip_pages.c", "spans_find(&failed_maps, address, 1)", "1"),
    vendor="rocm",
    options={"version": 71700000},
)
def test_unmap_that_fails_is_not_taken_for_done(rig):
    vbar = aimdo.VBAR(PAGE)
    rig.fail("map_page")  # which excuses one unmap of that address, and no later one
    rig.fill(vbar)
    rig.fail("unmap_page", times=10**6)
    with refusal("could not free a page"):
        rig.evict(vbar)
    assert vbar.resident_bytes == rig.info.used_bytes == PAGE
    assert ["would not take some memory back" in warning for warning in rig.warnings] == [True]
    rig.fail("unmap_page", times=1)
    rig.evict(vbar)
    assert vbar.resident_bytes == rig.info.used_bytes == 0


@scenario(
    Without("more open files", "base/linux/system.c", "setrlimit(RLIMIT_NOFILE, &limit)", "0"),
    vendor="rocm",
    system="linux",
    options=RDNA_3 | {"version": 71460850},
)
def test_pages_do_not_use_up_the_open_files(rig):
    rig.limit_open_files(soft=32, hard=1024)
    vbar = aimdo.VBAR(32 * PAGE)
    assert vbar.page_size == PAGE
    assert rig.fill(vbar) == vbar.size
    assert rig.warnings == []


@scenario(vendor="rocm", system="linux", options={"version": 71460850})
def test_ample_limit_on_open_files_need_not_rise(rig):
    rig.limit_open_files(soft=1024, hard=1024)  # equal, as in many containers
    assert rig.device.virtual_memory


@scenario(
    Without("settling on RDNA 4", "hip_driver.c", "device->settle_ns = SETTLE_NS", ""),
    vendor="rocm",
)
def test_fresh_mappings_keep_what_is_written_at_once(rig):
    vbar = aimdo.VBAR(32 * PAGE)
    for offset in range(0, vbar.size, PAGE):
        with vbar.pinned(offset, PAGE):
            assert rig.write_lands(vbar.address + offset)
    assert Weights(rig, streaming=False).arrive_intact()


@scenario(
    Without("the wait itself", "residency/page.c", "    device_settle(device);\n", ""),
    vendor="rocm",
    options={"gfx": 0x1100, "lossy_ns": 300_000_000},
    AIMDO_SETTLE_MS="300",
)
def test_no_other_thread_gets_a_page_that_has_not_settled(rig):
    vbar = aimdo.VBAR(PAGE)
    first = threading.Thread(target=vbar.fault, args=(0, 1))
    first.start()
    while not rig.device.info().held_bytes:
        pass
    assert vbar.fault(0, 1)
    assert rig.write_lands(vbar.address)


@scenario(
    Without("settling torch's pool", "allocator/pressure.c", "after > reserved", "0"),
    Without("settling torch's segments", "hip_hooks.c", "pressure_settle(current_ordinal())", ""),
    vendor="rocm",
    options={"lossy_ns": 200_000_000},
    AIMDO_SETTLE_MS="200",
)
def test_torchs_fresh_mappings_settle_too(rig):
    assert rig.device.hooks_fire()
    torch, address, handle = rig.runtime.torch, ctypes.c_uint64(), ctypes.c_uint64()
    assert torch.torch_malloc_async(PAGE) == 0
    assert rig.write_lands(None)
    assert torch.torch_reserve(PAGE, ctypes.byref(address)) == 0
    assert torch.torch_create(PAGE, ctypes.byref(handle)) == 0
    assert torch.torch_map(address, PAGE, handle) == 0
    assert rig.write_lands(address.value)


@scenario(vendor="rocm", options=RDNA_3)
def test_other_gpus_do_not_wait(rig):
    assert rig.device.traits().settle_ns == 0


# ---- Host memory and captures ----


@scenario(
    Without("locked edges", "hip_driver.c", "_block = true", "_block = false"),
    vendor="rocm",
)
def test_steady_streaming_never_blocks_the_host(rig):
    weights = Weights(rig)
    at_start_up = rig.state.blocking_uploads
    assert weights.arrive_intact(passes=4)
    assert weights.locked_bytes > 7 * MIB
    assert rig.state.blocking_uploads == at_start_up


@scenario(
    Without("our list of spans", "hip_host.c", "spans_find(&locked, begin, end - begin)", "0"),
    Without(
        "asking about others", "hip_host.c", "is_registered(begin) || is_registered(end - 1)", "0"
    ),
    vendor="rocm",
)
def test_nothing_is_registered_twice(rig):
    outer, foreign = ctypes.create_string_buffer(MIB), ctypes.create_string_buffer(MIB)
    inner = (ctypes.c_char * (MIB // 4)).from_buffer(outer, MIB // 4)
    assert rig.runtime.torch.torch_pin(ctypes.addressof(foreign) // 4096 * 4096, MIB + 4096) == 0
    weights = Weights(rig, hosts=[inner, outer, foreign])
    assert weights.arrive_intact(passes=3)
    assert weights.locked_bytes < MIB // 2


@scenario(
    Without("waiting out captures", "hip_host.c", "aimdo_capture_active()", "0"),
    vendor="rocm",
    options=[NEVER_RUN, {}],
)
def test_streaming_beside_a_capture_does_not_invalidate_it(rig):
    weights, stream = Weights(rig), rig.controls.aimdo_sim_create_stream()
    with rig.capture():
        assert weights.arrive_intact(passes=3, stream=stream)
    assert weights.arrive_intact(passes=2)
    assert weights.locked_bytes > 7 * MIB
    assert rig.warnings == []


@scenario(
    Without("error 906", "hip_driver.c", "code == HIP_IMPLICIT_CAPTURE", "0"),
    vendor="rocm",
)
def test_default_stream_is_capturing_when_it_says_so_with_an_error(rig):
    weights, stream = Weights(rig), rig.hip.create_stream(BLOCKING)
    assert rig.runtime.torch.torch_begin_capture(stream) == 0
    with refusal("no fixed address for a graph"):
        weights.arrive_intact()
    assert rig.runtime.torch.torch_end_capture(stream) == 0


# ---- Addresses under WSL ----

WSL = RDNA_3 | {"address_bytes": 128 * MIB}
FEW_ADDRESSES = "few GPU addresses"


def enter_wsl(rig):
    rig.write_kernel_file("/proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n")
    assert len(rig.warnings) == 1  # of the budget


def model_of(rig, size):
    """Eight weights that stay, in a VBAR of that size, made as a model's is."""
    handle = rig.library.create("vbar_create_movable", rig.device.handle, size, PAGE)
    return Weights(rig, streaming=False, vbar=SimpleNamespace(_handle=handle))


@scenario(
    Without(
        "sparing addresses", "linux/machine.c", "addresses = adapter.is_paged", "addresses = 0"
    ),
    vendor="rocm",
    system="linux",
    options=WSL,
    AIMDO_SIM_VRAM="64MiB",
)
def test_models_run_and_leave_addresses_for_torch(rig):
    enter_wsl(rig)
    small = model_of(rig, 16 * MIB)
    assert small.arrive_intact()
    assert len(rig.warnings) == 1
    # The first would leave torch too few, and the second cannot be had at all.
    large = [model_of(rig, size) for size in (80 * MIB, 200 * MIB)]
    assert all(each.arrive_intact(2) for each in large)
    assert rig.device.info().held_bytes == 48 * MIB
    assert rig.runtime.allocator.try_allocate(40 * MIB)
    assert small.arrive_intact()
    assert [FEW_ADDRESSES in warning for warning in rig.warnings] == [False, True]


@scenario(vendor="rocm", system="linux", options=WSL, AIMDO_SIM_VRAM="64MiB")
def test_weights_stream_with_no_addresses_left_for_the_ring(rig):
    enter_wsl(rig)
    weights = Weights(rig, vbar=aimdo.VBAR(100 * MIB))
    assert weights.arrive_intact(3)
    assert [FEW_ADDRESSES in warning for warning in rig.warnings] == [False, True]


# ---- Addresses on Windows ----

POOL = "windows/addresses.c"


@scenario(
    Without("reusing addresses", POOL, "chosen = smallest_idle(size)", "chosen = NULL"),
    vendor="rocm",
    system="windows",
)
def test_models_come_and_go_on_many_threads_without_wearing_out_addresses(rig):
    in_use = set()

    def cycle(index):
        with aimdo.VBAR((4 + index % 5) * GIB) as vbar:
            assert vbar.address not in in_use
            in_use.add(vbar.address)
            assert vbar.fault(vbar.size - 1, 1)
            in_use.remove(vbar.address)

    with ThreadPoolExecutor(4) as pool:
        failures = [job.exception() for job in [pool.submit(cycle, i) for i in range(100)]]
    assert not any(failures)
    assert rig.state.spent_address_bytes <= 4 * 18 * GIB


@scenario(
    Without("the bound", POOL, "if (size > left) return DRIVER_NO_ADDRESSES;", ""),
    Without("counting torch's addresses", "hip_hooks.c", "hip_count_addresses(size)", ""),
    Without(
        "counting physical memory", "hip_driver.c", "hip_count_addresses(device->total_bytes)", ""
    ),
    vendor="rocm",
    system="windows",
    AIMDO_SIM_VRAM="96GiB",
)
def test_running_out_of_addresses_is_an_error_and_not_a_crash(rig):
    vbars = [aimdo.VBAR(32 * GIB)]
    assert rig.runtime.torch.torch_reserve(64 * GIB, ctypes.byref(ctypes.c_uint64())) == 0
    vbars.append(aimdo.VBAR(32 * GIB))
    with refusal("all are used up"):
        aimdo.VBAR(32 * GIB)
    model = model_of(rig, 32 * GIB)
    assert model.arrive_intact()
    vbars.pop().close()
    assert aimdo.VBAR(10 * GIB).fault(0, 1)


@scenario(vendor="rocm", system="windows", options={"version": 71700000})
def test_newer_runtimes_have_more_addresses(rig):
    assert aimdo.VBAR(300 * GIB).fault(0, 1)


@scenario(
    Without("draining", "hip_driver.c", ".shut_down = hip_drain_addresses,", ""),
    vendor="rocm",
    system="windows",
)
def test_pool_is_drained_at_exit(rig):
    late = aimdo.VBAR(GIB)
    aimdo.VBAR(GIB).close()
    assert rig.info.reservations == 3  # with that of the page that was tried at start-up
    rig.run_exit_handlers()
    assert rig.info.reservations == 1
    late.close()
    assert rig.info.reservations == 0
