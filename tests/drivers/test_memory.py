"""What both vendors' plugins must do with memory."""

import aimdo

from .rig import MIB, PAGE, Weights, refusal
from .scenario import Without, scenario

MODES = [{"allocator": name} for name in ("native", "async", "expandable")]


@scenario(options={"gfx": 0x1100, "lossy_ns": 0}, AIMDO_SIM_VRAM="32MiB")
def test_a_thousand_evictions_and_refills_lose_no_memory(rig):
    kept = aimdo.VBAR(2 * PAGE)
    for cycle in range(1000):
        with aimdo.VBAR(PAGE * (1 + cycle % 2)) as passing:
            assert (
                rig.fill(kept) + rig.fill(passing)
                == rig.info.used_bytes
                == kept.size + passing.size
            )
            rig.evict(kept)
        assert rig.info.used_bytes == 0


@scenario(options=MODES, AIMDO_SIM_VRAM="64MiB", AIMDO_HEADROOM="4MiB")
def test_weights_give_way_before_torch_allocates(rig):
    vbar = aimdo.VBAR(64 * MIB)
    assert rig.fill(vbar) == 60 * MIB
    assert rig.runtime.allocator.try_allocate(20 * MIB)
    assert vbar.resident_bytes == 40 * MIB
    assert rig.warnings == []


@scenario(options={"allocator": "async"}, AIMDO_SIM_VRAM="64MiB", AIMDO_HEADROOM="4MiB")
def test_request_that_the_pool_can_serve_evicts_nothing(rig):
    vbar = aimdo.VBAR(64 * MIB)
    rig.runtime.allocate(20 * MIB)
    rig.runtime.free(20 * MIB)
    assert vbar.fault(0, 40 * MIB)
    vbar.unpin(0, 40 * MIB)
    rig.runtime.allocate(20 * MIB)
    assert vbar.resident_bytes == 40 * MIB


@scenario(
    Without("trimming the pool", "cuda_hooks.c", "cuda.cuMemPoolTrimTo(pool, 0)", "(void)pool"),
    vendor="cuda",
    options={"allocator": "async"},
    AIMDO_SIM_VRAM="64MiB",
    AIMDO_HEADROOM="4MiB",
)
def test_pool_that_refuses_gives_back_what_it_gathered(rig):
    vbar = aimdo.VBAR(64 * MIB)
    rig.runtime.allocate(20 * MIB)
    assert rig.runtime.torch.torch_malloc_async(50 * MIB) != 0
    rig.poll()
    assert rig.fill(vbar) == 40 * MIB


@scenario(
    Without(
        "rebinding read-only entries",
        "base/linux/modules.c",
        "if (read_only && mprotect",
        "if (read_only || mprotect",
    ),
    Without(
        "lazily bound entries",
        "base/linux/modules.c",
        "search_relocations(module, job, DT_JMPREL, DT_PLTRELSZ);",
        "",
    ),
    vendor="rocm",
    system="linux",
)
def test_both_kinds_of_import_entry_are_rebound(rig):
    assert rig.device.hooks_fire()
    with rig.capture():
        assert rig.library.aimdo_capture_active()
    assert not rig.library.aimdo_capture_active()


def check_plain_allocations_serve(rig, cause="no working virtual memory"):
    resident, streaming = Weights(rig, streaming=False), Weights(rig)
    assert resident.arrive_intact(2)
    assert streaming.arrive_intact(3)
    assert resident.vbar.resident_bytes == resident.vbar.size
    rig.library.aimdo_thread_set_in_call(False)  # or so large a tensor would spill
    rig.runtime.allocate(rig.device.total_bytes - 12 * MIB)
    assert resident.vbar.resident_bytes < 12 * MIB
    assert resident.arrive_intact(2)
    assert [cause in warning for warning in rig.warnings] == [True]
    with refusal("has no address"):
        print(aimdo.VBAR(PAGE).address)


@scenario(
    Without("the trial", "device/probe.c", "code != DRIVER_OK) return false", "code) return true")
)
def test_gpu_that_claims_virtual_memory_but_reserves_none_gets_plain_allocations(rig):
    rig.fail("reserve", times=10**6, code=801)
    check_plain_allocations_serve(rig)


@scenario()
def test_gpu_whose_mappings_cannot_be_used_gets_plain_allocations(rig):
    rig.fail("enable_page", times=10**6, code=801)
    check_plain_allocations_serve(rig)


@scenario(
    Without(
        "a second page",
        "device/probe.c",
        "if (code == DRIVER_OK) code = check_first(address, stream);",
        "",
    ),
    vendor="rocm",
    options=[{"shared_pages": 1}, {"misplaced_unmap": 1}],
)
def test_gpu_whose_pages_disturb_each_other_gets_plain_allocations(rig):
    check_plain_allocations_serve(rig)


@scenario(
    Without("distrusting old HIP", "windows/machine.c", "hip.version < UNMAPS_RIGHTLY_FROM", "0"),
    vendor="rocm",
    system="windows",
    options=[{"version": 70151803}, {"version": 60450101}],
)
def test_hip_that_unmaps_the_wrong_page_is_not_even_tried(rig):
    check_plain_allocations_serve(rig, "before 7.2")


@scenario(
    Without("counting GPUs", "windows/machine.c", "count > 1", "0"),
    vendor="rocm",
    system="windows",
    options=[{"version": 71460850}, {"version": 71526333}],
)
def test_hip_that_cannot_unmap_beside_another_gpu_is_not_even_tried(rig):
    check_plain_allocations_serve(rig, "HIP_VISIBLE_DEVICES")


@scenario(
    vendor="rocm",
    system="windows",
    options=[{"version": 71460850, "other_gpu_hidden": 1}, {"version": 71600000}],
)
def test_hip_that_can_unmap_keeps_its_virtual_memory(rig):
    assert rig.fill(aimdo.VBAR(2 * PAGE)) == 2 * PAGE
    assert rig.warnings == []


@scenario(vendor="rocm", system="linux", options={"version": 71460850})
def test_hip_that_would_use_up_the_open_files_gets_plain_allocations(rig):
    rig.limit_open_files(soft=32, hard=32)
    check_plain_allocations_serve(rig, "ulimit -Hn")


@scenario(AIMDO_VIRTUAL_MEMORY="off")
def test_bad_switch_is_refused_clearly(rig):
    with refusal("AIMDO_VIRTUAL_MEMORY='off' is unknown: give 0"):
        aimdo.VBAR(PAGE)


@scenario(AIMDO_SETTLE_MS="soon")
def test_bad_delay_is_refused_clearly(rig):
    with refusal("AIMDO_SETTLE_MS='soon' is not a delay"):
        aimdo.VBAR(PAGE)
