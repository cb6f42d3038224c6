"""Compiles each vendor's fake driver for each system, and its plugin less each workaround.

Usage: python -m fake_driver.build HEADERS FOLDER
"""

import importlib
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from .names import library_names

TESTS = Path(__file__).parents[1]
PACKAGES = TESTS.parent / "packages"
NATIVE = TESTS / "fake_driver/native"
CORE, SIM = PACKAGES / "aimdo-core/native", PACKAGES / "aimdo-sim/native"
PLATFORMS = {"linux": "manylinux_2_17_x86_64", "windows": "win_amd64"}
HOOK = runpy.run_path(str(CORE.parent / "native_build.py"))


def include_flags(headers):
    folders = [CORE, SIM, NATIVE]
    return [*(f"-I{folder}" for folder in folders), f"-isystem{headers}", "-D__HIP_PLATFORM_AMD__"]


def link(platform, headers, output, *inputs):
    output.parent.mkdir(parents=True, exist_ok=True)
    flags = [*HOOK["FLAGS"], "-Werror", *include_flags(headers)]
    if HOOK["system_of"](platform) == "linux":
        flags += [f"-Wl,-soname,{output.name}", "-Wl,-rpath,$ORIGIN", "-pthread"]
    else:  # vendors' headers declare what we define
        flags += ["-Wno-dll-attribute-on-redeclaration"]
    command = [*HOOK["compiler_for"](platform), *flags, "-o", output, *inputs]
    subprocess.run(command, cwd=output.parent, check=True)


def build_fake_driver(vendor, platform, headers, folder):
    system = HOOK["system_of"](platform)
    paths = {
        role: folder / name for role, name in library_names(vendor, system == "windows").items()
    }
    build, driver = partial(link, platform, headers), paths["driver"]
    simulator = [SIM / f"sim_{part}.c" for part in ("state", "memory", "streams", "graphs")]
    simulator += [
        CORE / "base" / system / "system.c",
        CORE / "base" / system / "files.c",
        NATIVE / "fake_driver.c",
        CORE / "base/spans.c",
    ]
    if vendor == "cuda":
        build(driver, NATIVE / "libcuda.c", *simulator)
        build(paths["torch"], NATIVE / "cudart.c", driver)
        build(paths["c10"], NATIVE / "c10_cuda.c", driver)
    else:
        hip = [*(NATIVE / f"hip_{part}.c" for part in ("runtime", "memory", "waits")), *simulator]
        for role, flags in {"driver": [], "driver_7": [], "driver_5": ["-DWITHOUT_R0600"]}.items():
            hsa = [paths[role].with_name(f"libhsa_for_{role}.so")] if system == "linux" else []
            if hsa:
                build(*hsa, NATIVE / "hip_hsa.c")
            build(paths[role], *hip, *hsa, *flags)
        build(paths["decoy_7"], NATIVE / "decoy.c")
        build(paths["decoy_6"], NATIVE / "decoy.c")
        # One library has each of the two kinds of ELF import entry.
        lazy, eager = (
            (["-Wl,-z,lazy"], ["-fno-plt", "-Wl,-z,now,-z,relro"])
            if system == "linux"
            else ([], [])
        )
        build(paths["c10"], NATIVE / "c10_hip.c", driver, *lazy)
        build(paths["torch"], NATIVE / "torch_hip.c", driver, *eager)
    if system == "linux":
        build(folder / "kernel.so", *sorted(NATIVE.glob("linux/*.c")), "-ldl")
        return
    build(folder / "dxgi.dll", NATIVE / "windows/dxgi.c")
    build(folder / "bcryptprimitives.dll", NATIVE / "windows/bcryptprimitives.c", "-ladvapi32")
    if vendor == "cuda":
        build(folder / "nvml.dll", NATIVE / "windows/nvml.c", driver)


def build_mutant(vendor, platform, folder, mutant):
    natives = [CORE, PACKAGES / f"aimdo-{vendor}/native"]
    sources = [source for native in natives for source in HOOK["sources_in"](native, platform)]
    (native,) = [native for native in natives if (native / mutant.file).exists()]
    text = (native / mutant.file).read_text()
    if mutant.old not in text:
        sys.exit(f"{mutant.file} no longer holds {mutant.old!r}: update {mutant.name!r}")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(native, Path(scratch, "native"))
        (copy / mutant.file).write_text(text.replace(mutant.old, mutant.new))
        # The rest keep their paths, by which Zig has cached them.
        for index, source in enumerate(sources):
            if source == native / mutant.file or (
                mutant.file.endswith(".h") and native in source.parents
            ):
                sources[index] = copy / source.relative_to(native)
        HOOK["compile_library"](sources, folder / mutant.library_name, platform)


def main(headers, root):
    for module in (TESTS / "drivers").glob("test_*.py"):
        importlib.import_module(f"drivers.{module.stem}")
    mutants = importlib.import_module("drivers.scenario").MUTANTS
    os.environ["CFLAGS"] = "-w"

    shutil.rmtree(root, ignore_errors=True)
    jobs = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for vendor, (system, platform) in product(("cuda", "rocm"), PLATFORMS.items()):
            folder = Path(root, f"{vendor}-{system}").absolute()
            folder.mkdir(parents=True)
            jobs.append(
                pool.submit(build_fake_driver, vendor, platform, Path(headers).absolute(), folder)
            )
            for mutant in mutants[vendor, system]:
                jobs.append(pool.submit(build_mutant, vendor, platform, folder, mutant))
    for job in jobs:
        job.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
