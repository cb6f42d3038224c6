"""The packages' metadata: one version, exact pins, and what an index shows."""

import re
from importlib import metadata
from pathlib import Path

import pytest

import aimdo

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[2]
PINS = {
    "aimdo": [
        "aimdo-core",
        "aimdo-comfyui",
        "aimdo-cuda",
        "aimdo-kernels",
        "aimdo-rocm",
        "aimdo-sim",
    ],
    "aimdo-comfyui": ["aimdo"],
    "aimdo-core": [],
    "aimdo-cuda": ["aimdo-core"],
    "aimdo-kernels": ["aimdo-core"],
    "aimdo-rocm": ["aimdo-core"],
    "aimdo-sim": ["aimdo-core"],
}


def test_version_is_written_once():
    patterns = ["*.toml", "*.ini", "ci/*", ".github/**/*.yml"]
    patterns += [f"packages/**/*.{suffix}" for suffix in ("py", "toml", "md", "c", "h")]
    version = re.compile(rf"(?<![\d.]){re.escape(aimdo.__version__)}(?!\.?\d)")
    places = [
        path.relative_to(ROOT).as_posix()
        for pattern in patterns
        for path in ROOT.glob(pattern)
        if path.is_file()
        for _ in version.findall(path.read_text(encoding="utf-8"))
    ]
    assert places == ["packages/aimdo-core/src/aimdo_core/__init__.py"]


@pytest.mark.parametrize("package", [path.name for path in sorted(ROOT.glob("packages/aimdo*"))])
def test_package_has_that_version_pins_its_siblings_and_describes_itself(package):
    found = metadata.distribution(package)
    assert found.version == aimdo.__version__
    pins = [requirement.partition(";")[0].strip() for requirement in found.requires or []]
    assert pins == [f"{sibling}=={aimdo.__version__}" for sibling in PINS[package]]
    assert found.metadata["Description"].startswith(f"# {package}\n")
    assert found.metadata["Keywords"]
    assert found.metadata.get_all("Classifier")
