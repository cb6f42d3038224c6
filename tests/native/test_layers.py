"""In the C core and the simulator, includes and calls point only downward, inside a folder too.

A source and its header count as one file. Calls are read from Linux's object files, so for
Windows' sources only the includes are checked.
"""

import graphlib
import re
import subprocess
from pathlib import Path

import pytest

from .build import CORE, SIM, sources_in

pytestmark = pytest.mark.tooling

# Lowest first. Each is a folder or a file at the top of native/.
LAYERS = ["aimdo", "base", "device", "host", "residency", "transfer", "allocator", "setup"]
SIM_PARTS = ["state", "memory", "graphs", "streams", "driver", "tensors"]
SIM_LAYERS = ["sim", *(f"sim_{part}" for part in SIM_PARTS)]


def name_of(path, root):
    return path.resolve().relative_to(root.resolve()).with_suffix("")


def includes(root):
    for path in root.rglob("*.[ch]"):
        for header in re.findall(r'^\s*#\s*include ["<](.+)[">]', path.read_text(), re.MULTILINE):
            for found in filter(Path.exists, {path.parent / header, root / header}):
                yield name_of(path, root), name_of(found, root), f"includes {header}"


def calls(root, scratch):
    definers, uses = {}, []
    for source in sources_in(root):
        name, output = name_of(source, root), scratch / "object.o"
        command = ["cc", "-std=c11", f"-I{root}", f"-I{CORE}", "-c", source, "-o", output]
        subprocess.run(command, check=True)
        for line in subprocess.check_output(["nm", "-gP", output], text=True).splitlines():
            symbol, kind, *_ = line.split()
            if kind == "U":
                uses.append((name, symbol))
            else:
                definers[symbol] = name
    return [(user, definers[used], f"uses {used}") for user, used in uses if used in definers]


def violations(root, scratch, layers=LAYERS):
    names = sorted({name_of(path, root) for path in root.rglob("*.[ch]")})
    if strays := [f"{name} is in no layer" for name in names if name.parts[0] not in layers]:
        return strays
    found, reasons = [], {name: {} for name in names}
    for user, used, reason in [*includes(root), *calls(root, scratch)]:
        if layers.index(used.parts[0]) > layers.index(user.parts[0]):
            found.append(f"upward: {user} {reason}")
        elif user != used:
            reasons[user][used] = reason
    try:
        graphlib.TopologicalSorter(reasons).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        steps = (f"{a} {reasons[a][b]}" for a, b in zip(circle[1:], circle, strict=False))
        found.append("circle: " + ", ".join(sorted(steps)))
    return found


def test_core_points_only_downward(tmp_path):
    assert violations(CORE, tmp_path) == []


def test_simulator_points_only_downward(tmp_path):
    assert violations(SIM, tmp_path, SIM_LAYERS) == []


@pytest.mark.parametrize(
    ("file", "addition", "expected"),
    [
        ("base/low.c", '#include "host/high.h"', "upward: base/low includes host/high.h"),
        ("base/low.c", '#include "../host/high.h"', "upward: base/low includes ../host/high.h"),
        ("base/windows/os.c", "#include <host/high.h>", "upward: base/windows/os includes host/"),
        ("base/low.c", "void high(void); void up(void) { high(); }", "upward: base/low uses high"),
        ("host/middle.c", "void high(void); void up(void) { high(); }", "circle: host/high uses"),
        ("host/middle.c", '#include "host/high.h"', "circle: host/high uses middle, host/middle"),
        ("elsewhere/new.c", "", "elsewhere/new is in no layer"),
    ],
)
def test_violation_is_caught(file, addition, expected, tmp_path):
    files = {
        "base/low.c": "void low(void) {}",
        "host/middle.c": "void low(void); void middle(void) { low(); }",
        "host/high.h": "void high(void);",
        "host/high.c": '#include "host/high.h"\nvoid middle(void); void high(void) { middle(); }',
    }
    files[file] = f"{files.get(file, '')}\n{addition}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (found,) = violations(tmp_path, tmp_path)
    assert found.startswith(expected)
