"""The hatchling hook that compiles the core and one plugin's `native/` into that plugin's library.

Plugins load this file by path, so that no build ever asks an index for a package of our name.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE = Path(__file__).parent
FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"]


def compile_library(plugin_root: Path, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise RuntimeError(
            f"aimdo needs a C compiler, and {compiler[0]!r} was not found. "
            "Install gcc or clang, or name one in CC."
        )
    sources = sorted([*(CORE / "native").glob("*.c"), *(plugin_root / "native").glob("*.c")])
    flags = [*FLAGS, *shlex.split(os.environ.get("CFLAGS", "")), f"-I{CORE / 'native'}"]
    subprocess.run([*compiler, *flags, *sources, "-o", output, "-pthread", "-ldl"], check=True)


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]  # its arity varies
    _scratch: str | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            for name in ("native", "native_build.py"):
                build_data["force_include"][str(CORE / name)] = f"_core/{name}"
            return

        package = self.metadata.name.replace("-", "_")
        library = f"{package}/lib{package}.so"
        if version == "editable":
            output = Path(self.root, "src", library)
        else:
            self._scratch = tempfile.mkdtemp()
            output = Path(self._scratch, "library")
            build_data["force_include"][str(output)] = library
        compile_library(Path(self.root), output)
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch)
