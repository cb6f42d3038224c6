"""mypy sees the real type of every public name, in the packages as they are installed."""

import re

import pytest

import aimdo
from support.models import run_python

from . import released

pytestmark = pytest.mark.tooling

# The real torch would take mypy a minute.
TORCH = """
from typing import Any
class Tensor: ...
class device: ...
def __getattr__(name: str) -> Any: ...
"""
CONFIGURATION = """
[mypy]
strict = True
mypy_path = stubs
[mypy-torch.*]
follow_imports = skip
follow_imports_for_stubs = True
[mypy-torch]
follow_imports = normal
"""
# Each wrong use names its error, and strict mypy complains of an `ignore` that is not needed.
PROGRAM = """
from pathlib import Path

import aimdo
import aimdo_comfyui
import aimdo_kernels
import torch
from typing_extensions import assert_type

class Model: ...
class Auto:
    @classmethod
    def from_pretrained(cls, name: str, *, variant: str = "") -> Model: return Model()

aimdo_comfyui.install()
assert_type(aimdo_kernels.install(), bool)
assert_type(aimdo_kernels.quantize_int8_rowwise(torch.Tensor()), tuple[torch.Tensor, torch.Tensor])
assert_type(aimdo.load(Auto, "name", variant="fp16", compress=True), Model)
assert_type(aimdo.load(Auto.from_pretrained, "name", device=0), Model)
assert_type(aimdo.load(Model), Model)
assert_type(aimdo.offload(Model(), torch.device(), checkpoint=Path(), compress=True), Model)
assert_type(aimdo.restore(aimdo.offload(Model(), 0)), Model)
aimdo.configure(vram_limit="1GiB", headroom=1, pinned_limit=None)
aimdo.report("report.html")
assert_type(aimdo.__version__, str)
backend, stats = aimdo.backend(), aimdo.stats(Model())
assert_type(backend.name, str)
assert_type(stats, aimdo.Stats)
assert_type(stats.kept_names, tuple[str, ...])
with aimdo.VBAR("1GiB", device="cuda") as vbar, vbar.pinned(0, 1) as signature:
    assert_type(vbar, aimdo.VBAR)
    assert_type(signature, int | None)
    assert_type(vbar.fault(0, 1), int | None)
    assert_type(vbar.tensor(0, 1), torch.Tensor)
    assert_type(vbar.device, torch.device)
misuse: ValueError = aimdo.UsageError()

aimdo.offload(Model(), compress="yes")  # type: ignore[arg-type]
aimdo.offload(Model(), 1.5)  # type: ignore[arg-type]
aimdo.load("name")  # type: ignore[call-overload]
aimdo.load(Auto, "name", compress="yes")  # type: ignore[call-overload]
aimdo.configure(vram_limit=1.5)  # type: ignore[arg-type]
aimdo.configure(limit=1)  # type: ignore[call-arg]
aimdo_kernels.adaln(torch.Tensor())  # type: ignore[call-arg]
aimdo.report(1)  # type: ignore[arg-type]
aimdo.VBAR()  # type: ignore[call-arg]
aimdo.VBAR(1, page_size=1)  # type: ignore[call-arg]
aimdo.unload  # type: ignore[attr-defined]
backend.title  # type: ignore[attr-defined]
stats.bytes  # type: ignore[attr-defined]
stats.weight_bytes = 0  # type: ignore[misc]
vbar.fault("0", 1)  # type: ignore[arg-type]
vbar.size = 0  # type: ignore[misc]
exhausted: ValueError = aimdo.ExhaustedError()  # type: ignore[assignment]
"""


def test_right_uses_pass_wrong_ones_are_refused_and_nothing_is_any(tmp_path, monkeypatch):
    names = [
        "aimdo_comfyui.install",
        *(f"aimdo.{name}" for name in aimdo.__all__),
        *(f"vbar.{name}" for name in dir(aimdo.VBAR) if not name.startswith("_")),
        *(f"stats.{name}" for name in released.STATS),
        *(f"backend.{name}" for name in released.BACKEND),
    ]
    (tmp_path / "stubs").mkdir()
    (tmp_path / "stubs/torch.pyi").write_text(TORCH)
    (tmp_path / "mypy.ini").write_text(CONFIGURATION)
    (tmp_path / "user.py").write_text(PROGRAM + "".join(f"reveal_type({n})\n" for n in names))
    monkeypatch.chdir(tmp_path)
    result = run_python("-m", "mypy", "user.py")
    assert result.returncode == 0, result.stdout + result.stderr
    types = dict(zip(names, re.findall('Revealed type is "(.*)"', result.stdout), strict=True))
    assert {name: kind for name, kind in types.items() if re.search(r"\bAny\b", kind)} == {}
