"""Builds each package's sdist into dist/, and its wheels for every platform."""

import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
DIST = ROOT / "dist"
PACKAGES = sorted(ROOT.glob("packages/*/"))
PLUGINS = [each for each in PACKAGES if "aimdo.backends" in (each / "pyproject.toml").read_text()]
PLATFORMS = runpy.run_path(str(ROOT / "packages/aimdo-core/native_build.py"))["ZIG_TARGETS"]


def build(package: Path, target: str, platform: str = "") -> None:
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", str(DIST)]
    environment = os.environ | {"AIMDO_BUILD_PLATFORM": platform}
    subprocess.run(command, cwd=package, env=environment, check=True)


def build_plugins(platform: str) -> None:
    for plugin in PLUGINS:
        build(plugin, "wheel", platform)


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    for package in PACKAGES:
        build(package, "sdist")
        if package not in PLUGINS:
            build(package, "wheel")
    print(
        "The first build for each Windows platform takes minutes: Zig compiles its C runtime.",
        flush=True,
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build_plugins, PLATFORMS))


if __name__ == "__main__":
    main()
