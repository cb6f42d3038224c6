"""`aimdo doctor`, on sound machines and on broken ones."""

import json
import os
from pathlib import Path

import pytest

from support.models import run_python

ROCM = [("rocm", "linux"), ("rocm", "windows")]


def doctor(options=None, **environment):
    result = run_python(
        "-m",
        "aimdo",
        "doctor",
        "--json",
        FAKE_DRIVER_OPTIONS=json.dumps(options or {}),
        **environment,
    )
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1), result.stderr
    assert "Traceback" not in result.stderr
    return report


def failed_checks(report):
    return {check["name"]: check for check in report["devices"][0]["checks"] if not check["ok"]}


@pytest.mark.sim
def test_sound_machine_passes_in_words():
    result = run_python("-m", "aimdo", "doctor", AIMDO_VRAM_LIMIT="2MiB")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok: ") == 4
    assert "variable     AIMDO_VRAM_LIMIT=2MiB" in result.stdout
    assert "and vram_limit, with" in result.stdout
    assert "GB/s" not in result.stdout
    assert result.stdout.endswith("aimdo works here.\n")


@pytest.mark.fake_driver
def test_describes_the_runtime_and_the_device():
    report = doctor({"integrated": 0})
    (device,) = report["devices"]
    vendor = os.environ["AIMDO_BACKEND"]
    described = (report["runtime"], device["name"], device["architecture"], device["generation"])
    assert (
        described
        == {
            "cuda": ("CUDA driver 13.0", "Simulated GeForce", "sm_89", None),
            "rocm": ("HIP 7.2.53211", "Simulated Radeon", "gfx1201", "RDNA 4"),
        }[vendor]
    )
    assert (
        device["budget_sources"]
        == {
            ("cuda", "posix"): ["cuMemGetInfo"],
            ("cuda", "nt"): ["NVML", "the DXGI budget"],
            ("rocm", "posix"): ["hipMemGetInfo"],
            ("rocm", "nt"): ["hipMemGetInfo", "the DXGI budget"],
        }[vendor, os.name]
    )
    assert (device["total_bytes"], device["integrated"]) == (1 << 30, False)
    assert Path(report["runtime_path"]).parent.samefile(os.environ["FAKE_DRIVER"])
    assert [plugin["name"] for plugin in report["plugins"] if plugin["status"] == "chosen"] == [
        vendor
    ]
    assert (report["ok"], report["warnings"]) == (True, [])


@pytest.mark.fake_driver(machines=[("rocm", "linux")])
def test_catches_a_leak_that_the_workaround_does_not_cure():
    report = doctor({"stubborn_leak": 1})
    assert "freed 0 bytes" in failed_checks(report)["eviction"]["detail"]
    assert "Update torch" in report["problems"][0]


@pytest.mark.fake_driver(machines=ROCM)
def test_catches_lost_writes_and_names_a_delay_that_cures_them():
    machine = {"gfx": 0x1100, "lossy_ns": 90_000_000}
    failed = failed_checks(doctor(machine, AIMDO_SIM_VRAM="96MiB"))
    assert list(failed) == ["writes"]
    assert "Set AIMDO_SETTLE_MS=100" in failed["writes"]["remedy"]
    assert doctor(machine, AIMDO_SIM_VRAM="96MiB", AIMDO_SETTLE_MS="100")["ok"]


@pytest.mark.fake_driver(machines=ROCM)
def test_catches_hooks_that_do_not_fire():
    report = doctor({"rocm_libraries": ["driver_7"]})
    assert list(failed_checks(report)) == ["hooks"]
    assert "cannot see torch's allocations" in report["warnings"][0]


@pytest.mark.fake_driver(machines=[("cuda", "linux"), ("rocm", "linux")])
def test_gpu_without_virtual_memory_passes_with_a_warning():
    report = doctor({"no_virtual_memory": 1})
    assert [check["name"] for check in report["devices"][0]["checks"]] == ["hooks", "streaming"]
    assert report["ok"]
    assert ["no working virtual memory" in warning for warning in report["warnings"]] == [True]


@pytest.mark.fake_driver(machines=[("rocm", "linux")])
def test_device_that_does_not_open_is_a_problem():
    (problem,) = doctor({"rocm_libraries": ["driver_5"]})["problems"]
    assert "older than ROCm 6.2" in problem
    assert "aimdo doctor" not in problem


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("environment", "remedy"),
    [
        ({"AIMDO_BACKEND": "none"}, "unset it"),
        ({"AIMDO_BACKEND": "rocm", "CUDA_VISIBLE_DEVICES": ""}, "torch finds no GPU"),
        ({"AIMDO_HEADROOM": "1GiB"}, "lower AIMDO_HEADROOM"),
        ({"AIMDO_SETTLE_MS": "nan"}, "give milliseconds"),
    ],
)
def test_problem_comes_with_its_remedy(environment, remedy):
    (problem,) = doctor(**environment)["problems"]
    assert remedy in problem


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("target", "generation"),
    [
        ("gfx906", "GCN 5"),
        ("gfx90a", "CDNA 2"),
        ("gfx942", "CDNA 3"),
        ("gfx1030", "RDNA 2"),
        ("gfx1100", "RDNA 3"),
        ("gfx1151", "RDNA 3.5"),
        ("gfx9999", None),
    ],
)
def test_generation_follows_the_gfx_target(target, generation):
    from aimdo_rocm import plugin

    assert plugin._generation(target) == generation
