"""Pins the core to this package's own version, and compiles the library."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class ExactPins(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = [f"aimdo-core=={metadata['version']}"]


def get_build_hook() -> object:
    """The shared one: from `_core/` in an sdist, else from the sibling package."""
    here = Path(__file__).parent
    core = here / "_core" if (here / "_core").is_dir() else here.parent / "aimdo-core"
    return runpy.run_path(str(core / "native_build.py"))["NativeBuildHook"]
