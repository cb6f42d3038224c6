"""Loads the shared build hook: from `_core/` in an sdist, else from the sibling package."""

import runpy
from pathlib import Path


def get_build_hook() -> object:
    here = Path(__file__).parent
    core = here / "_core" if (here / "_core").is_dir() else here.parent / "aimdo-core"
    return runpy.run_path(str(core / "native_build.py"))["NativeBuildHook"]
