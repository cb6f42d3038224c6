"""Compiles the stand-in for the kernel driver, and those for torch's libraries.

Usage: python -m real_hip.build TOOLS HIP FOLDER, where HIP is libamdhip64 or its folder.
"""

import sys
from pathlib import Path

from fake_driver import build as fake
from fake_driver.names import library_names

PLATFORM = fake.PLATFORMS["linux"]


def find_runtime(given):
    found = sorted(given.glob("libamdhip64.so*")) if given.is_dir() else [given]
    if not found or not found[0].is_file():
        sys.exit(f"There is no HIP runtime at {given}: name libamdhip64.so.N, or its folder.")
    return found[0].resolve()


def main(tools, given, folder):
    runtime, headers = folder / "runtime.so", tools / "headers"
    sources = sorted(Path(__file__).with_name("native").glob("*.c"))
    includes = [f"-isystem{tools}/hip/include", f"-isystem{tools}/hip/include/libdrm"]
    fake.link(PLATFORM, headers, folder / "stand_in.so", *includes, *sources, "-ldl")
    runtime.unlink(missing_ok=True)
    runtime.symlink_to(find_runtime(given))
    for role, source in [("c10", "c10_hip.c"), ("torch", "torch_hip.c")]:
        output = folder / library_names("rocm", windows=False)[role]
        fake.link(PLATFORM, headers, output, "-DORDINAL=0", fake.NATIVE / source, runtime)


if __name__ == "__main__":
    main(*(Path(each).absolute() for each in sys.argv[1:]))
