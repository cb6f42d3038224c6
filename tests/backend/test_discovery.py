"""Choosing the plugin, each time in a new process with a stand-in for torch's version file."""

import re
import subprocess

import pytest

from aimdo_core import VERSION
from support.models import run_python

pytestmark = pytest.mark.tooling

ASK = """if True:
    import sys, aimdo
    assert "torch" not in sys.modules
    try:
        print(aimdo.backend().name)
    except aimdo.AimdoError as error:
        print(error)
"""


def ask(folder, version_py="", backend=None):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    (folder / "torch/version.py").write_text(version_py)
    result = run_python("-c", ASK, PYTHONPATH=folder, AIMDO_BACKEND=backend)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def add_rocm_plugin(folder, source, version):
    metadata = folder / "aimdo_rocm-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: aimdo-rocm\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text("[aimdo.backends]\nrocm = stand_in:plugin\n")
    (folder / "stand_in.py").write_text(f"from aimdo_core.backend.plugin import Plugin\n{source}")


@pytest.mark.parametrize(
    ("version_py", "answer"),
    [
        ("__version__ = '2.9.0'\ncuda = '12.8'\nhip = None", "cuda"),
        ("__version__ = '2.9.0+rocm7'\ncuda: Optional[str] = '12.8'", "cuda"),
        ("__version__ = '2.9.0+cu128'", "cuda"),
        ("__version__ = '2.9.0a0+git'\ncuda = '12.8'\nhip: str = '7.1'", "rocm"),
        ("__version__ = '2.9.0+rocm7.1'", "rocm"),
        ("__version__ = '2.9.0+cpu'\ncuda = None\nhip = None", "set AIMDO_BACKEND=sim"),
        ("not python!", "cannot be read"),
    ],
)
def test_vendor_comes_from_torch(tmp_path, version_py, answer):
    got = ask(tmp_path, version_py)
    assert got == answer if answer in ("cuda", "rocm") else answer in got


@pytest.mark.parametrize(
    ("backend", "answer"),
    [
        ("sim", "sim"),
        (" SIM ", "sim"),
        ("none", "AIMDO_BACKEND is none"),
        ("x", "AIMDO_BACKEND='x'"),
    ],
)
def test_variable_overrides_detection(tmp_path, backend, answer):
    assert ask(tmp_path, "cuda = '12.8'", backend).startswith(answer)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('half installed')", "half installed"),
        ("raise TypeError('of another age')", f"version 9.9, but aimdo is {VERSION}"),
        (f"plugin = Plugin('rocm', '{VERSION}', __file__, None)", "does not load"),
        (f"plugin = Plugin('rocm', '{VERSION}', __file__ + '.so', None)", "provides ABI 99"),
    ],
)
def test_broken_plugin_is_explained_at_first_use(tmp_path, source, cause):
    add_rocm_plugin(tmp_path, source, "9.9" if "9.9" in cause else VERSION)
    compiler = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "stand_in.py.so"]
    subprocess.run(compiler, input=b"int aimdo_abi_version(void) { return 99; }", check=True)
    answer = ask(tmp_path, "hip = '7.1'")
    assert cause in answer
    assert re.search(r"run: .*pip install .*aimdo-rocm", answer)


def test_missing_plugin_says_what_to_install():
    script = "from importlib import metadata as m; m.entry_points = lambda group: m.EntryPoints()\n"
    answer = run_python("-c", script + ASK, AIMDO_BACKEND="cuda").stdout
    assert "aimdo-cuda is not installed" in answer
    assert re.search(r"run: .*pip install .*aimdo-cuda", answer)


def test_settings_and_stats_need_no_plugin():
    script = "import aimdo; aimdo.configure(vram_limit='1GiB'); print(aimdo.stats().weight_bytes)"
    assert run_python("-c", script, AIMDO_BACKEND="none").stdout == "0\n"


def test_no_visible_gpu_is_a_clear_error():
    script = "import aimdo, torch; aimdo.offload(torch.nn.Linear(2, 2))"
    result = run_python("-c", script, AIMDO_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert "BackendError: torch finds no GPU" in result.stderr
