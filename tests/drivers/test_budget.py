"""Where the budget comes from: on Windows, under WSL, and on integrated GPUs."""

import aimdo

from .rig import GIB, MIB
from .scenario import Without, scenario

FAST = {"gfx": 0x1100, "lossy_ns": 0}
NO_BUDGET = "budget for this GPU cannot be read"

# ---- Windows ----


@scenario(
    Without(
        "the DXGI budget",
        "residency/measure.c",
        "!os_adapter_budget(&device->adapter, OS_LOCAL_MEMORY, &system)",
        "1",
    ),
    system="windows",
    options=[
        FAST | {"budget_bytes": 64 * MIB, "allocator": name}
        for name in ("native", "async", "expandable")
    ],
    AIMDO_HEADROOM="4MiB",
)
def test_nothing_spills_although_nothing_would_fail(rig):
    vbar = aimdo.VBAR(128 * MIB)
    assert rig.fill(vbar) == 60 * MIB
    rig.runtime.allocate(32 * MIB)
    assert (vbar.resident_bytes, rig.state.peak_spilled_bytes) == (28 * MIB, 0)
    assert rig.warnings == []


@scenario(
    Without(
        "our own count",
        "residency/measure.c",
        "(ours->held_bytes + ours->others_bytes)",
        "system.used_bytes",
    ),
    Without(
        "remembering torch's share",
        "residency/measure.c",
        "system.used_bytes + slack < system.allowed_bytes",
        "1",
    ),
    system="windows",
    options=FAST,
    AIMDO_HEADROOM="4MiB",
)
def test_one_poll_follows_a_budget_that_falls_under_us(rig):
    vbar = aimdo.VBAR(96 * MIB)
    rig.runtime.allocate(20 * MIB)
    rig.fill(vbar)
    rig.poll()
    rig.state.budget_bytes = 48 * MIB
    rig.poll()
    assert vbar.resident_bytes == 24 * MIB
    rig.state.budget_bytes = 0
    rig.poll()
    assert rig.fill(vbar) == 96 * MIB


@scenario(
    Without("NVML", "cuda_driver.c", "nvml_open(device->id.pci_bus_id)", "NULL"),
    vendor="cuda",
    system="windows",
    AIMDO_SIM_VRAM="64MiB",
    AIMDO_HEADROOM="4MiB",
)
def test_nvml_shows_what_other_programs_take(rig):
    rig.controls.aimdo_sim_allocate_unseen(32 * MIB)
    assert rig.fill(aimdo.VBAR(64 * MIB)) == 28 * MIB


@scenario(vendor="cuda", system="windows", options={"nvml": False})
def test_nvml_is_optional(rig):
    assert rig.device.traits().free_source == b"cuMemGetInfo"
    assert rig.fill(aimdo.VBAR(8 * MIB)) == 8 * MIB


@scenario(
    Without(
        "node 0",
        "hip_driver.c",
        "memcpy(id->luid,",
        "id->node_mask = properties->node_mask; memcpy(id->luid,",
    ),
    vendor="rocm",
    system="windows",
)
def test_second_amd_gpu_has_a_budget(rig):
    assert rig.device.traits().system_budget


# Without our stand-in there is Wine's own DXGI, which has no adapter of that LUID.
@scenario(system="windows", options=[{"wrong_luid": 1}, {"dxgi": False}], AIMDO_SIM_VRAM="64MiB")
def test_unmatched_adapter_degrades_with_one_message(rig):
    assert rig.fill(aimdo.VBAR(128 * MIB)) == 60 * MIB
    assert [NO_BUDGET in warning for warning in rig.warnings] == [True]


@scenario(vendor="cuda", system="windows", options={"tcc": 1}, AIMDO_SIM_VRAM="64MiB")
def test_compute_only_driver_needs_no_budget(rig):
    assert rig.fill(aimdo.VBAR(128 * MIB)) == 62 * MIB
    assert rig.warnings == []


@scenario(
    Without("RAM on Windows", "residency/measure.c", "if (device->hardware.integrated)", "if (0)"),
    system="windows",
    options={"integrated": 1},
    AIMDO_SIM_VRAM="4TiB",
)
def test_integrated_gpu_on_windows_gets_less_than_all_ram(rig):
    assert 0 < rig.device.spare_bytes() < rig.device.ram_bytes


@scenario(
    vendor="rocm",
    system="windows",
    options={"integrated": 1, "dedicated_bytes": 4 << 40},
    AIMDO_SIM_VRAM="4TiB",
)
def test_carve_out_on_windows_is_not_ram(rig):
    assert rig.device.spare_bytes() > 3 << 40


@scenario(
    vendor="rocm",
    system="windows",
    options={"integrated": 1, "dedicated_bytes": 2 << 40},
    AIMDO_SIM_VRAM="4TiB",
)
def test_carve_out_on_windows_fills_before_ram(rig):
    assert 0 <= room(rig) - (2 << 40) < rig.device.ram_bytes


# ---- Linux ----

# A machine of 8 GiB keeps 2 for the system.
KEPT = 2 * GIB


def set_ram(rig, available):
    rig.write_kernel_file("/sys/fs/cgroup/memory.max", f"{8 * GIB}\n")
    rig.write_kernel_file("/proc/meminfo", f"MemFree: 1 kB\nMemAvailable: {available // 1024} kB\n")


def room(rig):
    aimdo.configure(headroom=0)
    return rig.device.spare_bytes()


@scenario(
    Without("noticing WSL", "base/linux/adapter.c", "strcasestr", "strstr"),
    system="linux",
    AIMDO_SIM_VRAM="64MiB",
)
def test_wsl_degrades_with_one_message(rig):
    rig.write_kernel_file("/proc/sys/kernel/osrelease", "4.4.0-19041-Microsoft\n")
    assert rig.fill(aimdo.VBAR(128 * MIB)) == 60 * MIB
    assert [NO_BUDGET in warning for warning in rig.warnings] == [True]


@scenario(
    Without("RAM on Linux", "residency/measure.c", "if (device->hardware.integrated)", "if (0)"),
    system="linux",
    options=FAST | {"integrated": 1},
)
def test_integrated_gpu_gives_way_when_ram_runs_short(rig):
    set_ram(rig, KEPT + 100 * MIB)
    assert room(rig) == 100 * MIB
    vbar = aimdo.VBAR(64 * MIB)
    rig.fill(vbar)
    set_ram(rig, KEPT - 24 * MIB)
    rig.poll()
    assert vbar.resident_bytes == 40 * MIB


@scenario(system="linux")
def test_discrete_gpu_ignores_ram(rig):
    set_ram(rig, MIB)
    assert room(rig) == GIB


@scenario(vendor="cuda", system="linux", options={"integrated": 1})
def test_page_cache_does_not_count_against_an_integrated_nvidia_gpu(rig):
    set_ram(rig, KEPT + 900 * MIB)
    rig.controls.aimdo_sim_allocate_unseen(1000 * MIB)
    assert room(rig) == 900 * MIB


@scenario(
    Without("the carve-out", "base/linux/adapter.c", 'kernel_number(path, "")', "0"),
    vendor="rocm",
    system="linux",
    options={"integrated": 1},
)
def test_carve_out_is_not_ram(rig):
    rig.show_in_sysfs(GIB)
    set_ram(rig, KEPT - 100 * MIB)
    assert room(rig) == GIB


@scenario(
    Without("skipping the carve-out", "linux/machine.c", "carve_out = true", "carve_out = false"),
    vendor="rocm",
    system="linux",
    options={"integrated": 1},
)
def test_carve_out_that_linux_passes_over_is_no_room(rig):
    rig.show_in_sysfs(64 * MIB)
    set_ram(rig, KEPT + 100 * MIB)
    assert room(rig) == 100 * MIB


BESIDE_A_DESKTOP = {
    "vendor": "rocm",
    "system": "linux",
    "options": FAST | {"desktop_bytes": 20 * MIB, "usage_lags": 1},
    "AIMDO_SIM_VRAM": "64MiB",
    "AIMDO_HEADROOM": "4MiB",
}
LONGER_THAN_A_LAG = 0.6


def fill_beside_a_desktop(rig):
    rig.pass_time(0)
    rig.show_in_sysfs(64 * MIB)
    vbar = aimdo.VBAR(64 * MIB)
    rig.state.lagging_bytes = 0  # from the pages that were tried at start-up
    rig.poll()
    assert rig.fill(vbar) == 40 * MIB
    return vbar


@scenario(
    Without("sysfs", "hip_driver.c", "hip_truly_free_bytes(device, available)", "available"),
    **BESIDE_A_DESKTOP,
)
def test_desktop_keeps_its_memory_as_it_grows_and_shrinks(rig):
    vbar = fill_beside_a_desktop(rig)
    rig.state.desktop_bytes, rig.state.usage_lags = 24 * MIB, 0
    for _ in range(4):  # as the background thread does
        rig.poll()
        rig.pass_time(LONGER_THAN_A_LAG / 3)
    assert vbar.resident_bytes == 36 * MIB
    rig.state.desktop_bytes = 0
    rig.poll()
    assert rig.fill(vbar) == 60 * MIB

    rig.pass_time(LONGER_THAN_A_LAG)
    rig.poll()
    rig.pass_time(LONGER_THAN_A_LAG)
    rig.state.desktop_bytes = 4 * MIB
    rig.poll()  # after a rest, one is enough
    assert vbar.resident_bytes == 56 * MIB


@scenario(
    Without("waiting out the lag", "linux/machine.c", "LAG_NS 500000000U", "LAG_NS 0"),
    **BESIDE_A_DESKTOP,
)
def test_memory_that_the_kernel_still_counts_is_not_evicted_twice(rig):
    vbar = fill_beside_a_desktop(rig)
    rig.runtime.allocate(10 * MIB)
    rig.poll()
    rig.poll()
    assert (vbar.resident_bytes, rig.state.lagging_bytes) == (30 * MIB, 10 * MIB)


@scenario(
    Without(
        "clamping",
        "residency/measure.c",
        "least(reported, device->hardware.total_bytes)",
        "reported",
    ),
    vendor="rocm",
    system="linux",
    options={"integrated": 1, "phantom_bytes": GIB},
)
def test_more_free_than_total_is_not_believed(rig):
    set_ram(rig, 7 * GIB)
    assert room(rig) == GIB
