"""The hatchling hook that compiles the core and one plugin's `native/` into that plugin's library.

Plugins load this file by path, so that no build ever asks an index for a package of our name.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE = Path(__file__).absolute().parent
FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"]

# The wheel tags that Zig builds for, from any system.
ZIG_TARGETS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "win_amd64": "x86_64-windows-gnu",
    "win_arm64": "aarch64-windows-gnu",
}


def chosen_platform() -> str:
    requested = os.environ.get("AIMDO_BUILD_PLATFORM", "").strip()
    if requested and requested not in ZIG_TARGETS:
        raise RuntimeError(
            f"AIMDO_BUILD_PLATFORM={requested!r} is unknown: use one of {', '.join(ZIG_TARGETS)}"
        )
    platform = requested or sysconfig.get_platform().replace("-", "_").replace(".", "_")
    if platform not in (*ZIG_TARGETS, "linux_x86_64", "linux_aarch64"):
        raise RuntimeError(f"aimdo runs on Linux and Windows, on x86-64 and arm64; not {platform}")
    return platform


def system_of(platform: str) -> str:
    return "windows" if platform.startswith("win") else "linux"


def compiler_for(platform: str) -> list[str]:
    if platform in ZIG_TARGETS:
        if not find_spec("ziglang"):
            raise RuntimeError(f"building for {platform} needs Zig; run: pip install ziglang")
        return [sys.executable, "-m", "ziglang", "cc", "-s", "-target", ZIG_TARGETS[platform]]
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise RuntimeError(
            f"aimdo needs a C compiler, and {compiler[0]!r} was not found. "
            "Install gcc or clang, or name one in CC."
        )
    return compiler


def sources_in(folder: Path, platform: str) -> list[Path]:
    """At any depth, but for the folders of other systems."""
    foreign = {"linux", "windows"} - {system_of(platform)}
    return sorted(source for source in folder.rglob("*.c") if source.parent.name not in foreign)


def compile_library(sources: list[Path], output: Path, platform: str) -> None:
    flags = [*FLAGS, *shlex.split(os.environ.get("CFLAGS", "")), f"-I{CORE / 'native'}"]
    libraries = ["-pthread", "-ldl"] if system_of(platform) == "linux" else []
    command: list[str | Path] = [
        *compiler_for(platform),
        *flags,
        *sources,
        "-o",
        output,
        *libraries,
    ]
    # Zig builds its Windows runtime anew, which takes minutes, if it is run from a folder above it.
    subprocess.run(command, cwd=output.parent if platform in ZIG_TARGETS else None, check=True)


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]  # its arity varies
    _scratch: str | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            for name in ("native", "native_build.py"):
                build_data["force_include"][str(CORE / name)] = f"_core/{name}"
            return

        platform, package = chosen_platform(), self.metadata.name.replace("-", "_")
        name = f"{package}.dll" if system_of(platform) == "windows" else f"lib{package}.so"
        # Apart, because a Windows link leaves other files beside its output.
        self._scratch = tempfile.mkdtemp()
        output = Path(self._scratch, name)
        folders = (CORE / "native", Path(self.root, "native"))
        compile_library(
            [c for each in folders for c in sources_in(each, platform)], output, platform
        )
        if version == "editable":
            shutil.move(output, Path(self.root, "src", package, name))
        else:
            build_data["force_include"][str(output)] = f"{package}/{name}"
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch)
