"""The C core as each plugin ships it."""

import importlib
import re
import subprocess
from pathlib import Path

import pytest

from aimdo_core.backend import native

pytestmark = pytest.mark.tooling

PACKAGES = Path(__file__).parents[2] / "packages"
FOLDERS = [PACKAGES / "aimdo-core/native", PACKAGES / "aimdo-sim/native"]


@pytest.mark.parametrize("name", ["cuda", "rocm", "sim"])
def test_library_exports_only_what_the_headers_declare(name):
    plugin = importlib.import_module(f"aimdo_{name}").plugin
    headers = [FOLDERS[0] / "aimdo.h", *(PACKAGES / f"aimdo-{plugin.name}/native").glob("*.h")]
    text = "".join(header.read_text() for header in headers)
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", plugin._library_path], text=True
    )
    exported = set(re.findall(r" T (?!_init|_fini)(\w+)", symbols))
    assert exported == set(re.findall(r"^AIMDO_EXPORT [^(]*?(\w+)\(", text, re.MULTILINE))


def test_python_mirrors_the_header():
    header = (FOLDERS[0] / "aimdo.h").read_text()
    for name, body in re.findall(r"typedef struct aimdo_(\w+) \{(.*?)\}", header, re.DOTALL):
        mirror = getattr(native, name.title().replace("_", ""))
        assert [field for field, _ in mirror._fields_] == re.findall(
            r"^ +\w+ \*?(\w+)[;\[]", body, re.MULTILINE
        )
    for name, value in re.findall(r"AIMDO_(\w+) = (-\d+),", header):
        assert getattr(native, name) == int(value)
    assert set(native.NOTICES) == set(map(int, re.findall(r"AIMDO_NOTICE_\w+ = (\d+)", header)))


@pytest.mark.parametrize("name", ["cuda", "rocm"])
def test_library_without_a_driver_fails_cleanly(name):
    library = importlib.import_module(f"aimdo_{name}").plugin._library
    assert library.aimdo_hooks_install() == 0
    with pytest.raises(native.AimdoError, match="could not open device 63"):
        library.create(library.aimdo_device_open, 63)
