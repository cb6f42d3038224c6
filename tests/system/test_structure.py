"""The rules that keep the Python in layers. pyproject.toml lists the layers."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import run_python

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[2]
CORE = ROOT / "packages/aimdo-core/src/aimdo_core"
INTERNALS = CORE / "torch_compat/internals.py"
OTHERS_INTERNALS = [
    CORE / f"integrations/{name}.py" for name in ("accelerate", "diffusers", "savers")
]
PRIVATE = re.compile(r"_[A-Za-z]\w*[A-Za-z0-9]|_C")
# Python's own, which are documented or have been there for ever.
STANDARD = {"_asdict", "_replace", "_at_fork_reinit", "_is_owned", "_run_module_as_main", "_thread"}
STANDARD |= {"_initializing"}


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def private_names_used(path):
    """As attributes, in imports, and as the strings that getattr and vars take."""
    names = set()
    for node in nodes_of(path):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            names.update(part for alias in node.names for part in alias.name.split("."))
    return set(filter(PRIVATE.fullmatch, names))


def names_defined(paths):
    names = {path.stem for path in paths}
    for node in (node for path in paths for node in nodes_of(path)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return names


def foreign_private_names(paths, allowed):
    ours = names_defined(paths) | STANDARD | allowed
    return {(path.name, name) for path in paths for name in private_names_used(path) - ours}


def test_imports_point_only_downward():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_torchs_private_names_stand_in_one_module():
    paths = [path for path in CORE.rglob("*.py") if path not in (INTERNALS, *OTHERS_INTERNALS)]
    assert foreign_private_names(paths, allowed={"_aimdo_patches"}) == set()


def test_comfyuis_private_names_stand_in_one_module_and_the_cores_in_none():
    paths = list((ROOT / "packages/aimdo-comfyui/src").rglob("*.py"))
    paths.remove(ROOT / "packages/aimdo-comfyui/src/aimdo_comfyui/_comfy.py")
    allowed = {"_interface", "_engine", "_comfy", "_kernels"}
    assert foreign_private_names(paths, allowed=allowed) == set()


def test_torch_that_lacks_private_names_gets_one_error_with_all_of_them():
    script = """if True:
        import torch, aimdo
        del torch._C._set_conj, torch._C._len_torch_dispatch_stack
        model = torch.nn.Linear(256, 256)
        for _ in range(2):
            try:
                aimdo.offload(model)
            except aimdo.AimdoError as error:
                print(torch.__version__ in str(error), error)
        assert type(model.weight) is torch.nn.Parameter
    """
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    first, second = result.stdout.splitlines()
    assert first == second
    assert first.startswith("True")
    assert "lacks torch._C._set_conj, torch._C._len_torch_dispatch_stack," in first
