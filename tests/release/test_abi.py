"""Our declarations against the vendors' own headers and library, and the core on arm64."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from aimdo_core.backend.native import UNAVAILABLE
from native.build import sources_in

from .places import ROOT, TOOLS, ZIG_TARGETS, wheel

pytestmark = pytest.mark.toolchains

CORE, SIM = ROOT / "packages/aimdo-core/native", ROOT / "packages/aimdo-sim/native"
ZIG = [sys.executable, "-m", "ziglang"]
HEADERS = {
    "cuda": ROOT / "packages/aimdo-cuda/native/cuda_api.h",
    "hip": ROOT / "packages/aimdo-rocm/native/hip_api.h",
}


def compile_assertions(api, folder, output, target=ZIG_TARGETS[0]):
    command = [*ZIG, "c++", "-target", target, "-std=c++17", "-w", "-c", "-D__HIP_PLATFORM_AMD__"]
    command += [f"-I{path}" for path in (folder, CORE, TOOLS / "headers")]
    command += [Path(__file__).with_name(f"abi_{api}.cpp"), "-o", output / "abi.o"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("target", ZIG_TARGETS)
@pytest.mark.parametrize("api", HEADERS)
def test_declarations_match_the_vendors_headers(api, target, tmp_path):
    result = compile_assertions(api, HEADERS[api].parent, tmp_path, target)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("api", "old", "new"),
    [
        ("hip", "INTEGRATED = 16", "INTEGRATED = 18"),
        ("hip", "unused[864]", "unused[856]"),
        ("hip", "hipMemGetInfo, size_t *", "hipMemGetInfo, unsigned *"),
        ("cuda", "cuMemUnmap, uint64_t", "cuMemUnmap, unsigned"),
    ],
)
def test_wrong_declaration_is_caught(api, old, new, tmp_path):
    (tmp_path / HEADERS[api].name).write_text(HEADERS[api].read_text().replace(old, new))
    assert "static assertion failed" in compile_assertions(api, tmp_path, tmp_path).stderr


def test_shipped_library_finds_every_symbol_in_a_real_hip_runtime(tmp_path):
    script = """if True:
        import ctypes, sys
        ctypes.CDLL(sys.argv[1])
        ours = ctypes.CDLL(sys.argv[2])
        ours.aimdo_last_error.restype = ctypes.c_char_p
        ours.aimdo_device_open(63, ctypes.byref(ctypes.c_void_p()))
        print(ours.aimdo_last_error().decode())
    """
    with zipfile.ZipFile(wheel("aimdo_rocm", "manylinux_2_17_x86_64")) as archive:
        ours = archive.extract("aimdo_rocm/libaimdo_rocm.so", tmp_path)
    command = [sys.executable, "-c", script, TOOLS / "hip/lib/libamdhip64.so.6", ours]
    # Only HIP itself answers with these codes: no device, or no such device.
    answer = subprocess.check_output(command, text=True).strip()
    assert answer.endswith(("(driver error 100)", "(driver error 101)"))


@pytest.mark.parametrize(
    ("target", "system", "emulator"),
    [
        ("aarch64-linux-gnu.2.17", "linux", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
        ("x86_64-windows-gnu", "windows", [ROOT / "ci/wine"]),
    ],
    ids=["qemu", "wine"],
)
def test_stress_on_another_platform(target, system, emulator, tmp_path):
    sources = [
        *ROOT.glob("tests/native/*.c"),
        *ROOT.glob("tests/native/stress/*.c"),
        *sources_in(CORE, system),
        *sources_in(SIM, system),
    ]
    program = tmp_path / "stress.exe"
    flags = ["-target", target, "-std=c11", "-O2", "-s", f"-I{CORE}", f"-I{SIM}"]
    subprocess.run([*ZIG, "cc", *flags, *sources, "-o", program], cwd=tmp_path, check=True)
    for seed in ("1", "2"):
        result = subprocess.run([*emulator, program, seed], capture_output=True, text=True)
        assert result.returncode == 0, f"seed {seed}: {result.stdout}{result.stderr}"


@pytest.mark.parametrize("package", ["aimdo_cuda", "aimdo_rocm"])
def test_shipped_arm64_library_loads(package, tmp_path):
    source = """
        #include <dlfcn.h>
        int main(int count, char **arguments) {
            int (*open)(int, void **) = dlsym(dlopen(arguments[1], RTLD_NOW), "aimdo_device_open");
            return -open(0, &(void *){0});
        }
    """
    (tmp_path / "load.c").write_text(source)
    with zipfile.ZipFile(wheel(package, "manylinux_2_17_aarch64")) as archive:
        library = archive.extract(f"{package}/lib{package}.so", tmp_path)
    build = [*ZIG, "cc", "-target", "aarch64-linux-gnu.2.17", "-O2", "load.c", "-o", "load"]
    subprocess.run(build, cwd=tmp_path, check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "load", library]
    assert subprocess.run(command).returncode == -UNAVAILABLE
