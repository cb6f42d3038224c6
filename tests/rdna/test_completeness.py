"""No kernel of the product's is left out."""

import ast
import importlib
import re
from pathlib import Path

from triton import JITFunction

from aimdo_kernels._ops import gemm

from .operations import NAMES, kernels_of
from .test_packing_and_experts import EXPERT_KERNELS, PACKING_KERNELS

PACKAGES = Path(__file__).parents[2] / "packages"
IMPORTS_TRITON = re.compile(r"^(import|from) (triton\b|.*\bjit\b)", re.MULTILINE)


def modules_with_triton():
    for source in PACKAGES.glob("*/src"):
        for path in source.rglob("*.py"):
            if IMPORTS_TRITON.search(text := path.read_text("utf-8")):
                name = ".".join(path.relative_to(source).with_suffix("").parts)
                yield importlib.import_module(name), ast.parse(text)


def entry_kernels():
    """Those that the host's code names, and those that no other kernel calls."""
    every, of_the_host, of_kernels = set(), set(), set()
    for module, tree in modules_with_triton():
        kernels = {name: each for name, each in vars(module).items() if type(each) is JITFunction}
        every.update(kernels.values())
        for statement in tree.body:
            names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            users = of_kernels if getattr(statement, "name", None) in kernels else of_the_host
            users.update(kernels[name] for name in names & kernels.keys())
    return of_the_host | (every - of_kernels)


def test_every_kernel_is_executed():
    """Each test that runs a kernel asserts that those which are listed for it have run."""
    listed = {kernel for name in NAMES for kernel in kernels_of(name)}
    assert entry_kernels() == listed | {gemm.unpack} | PACKING_KERNELS | EXPERT_KERNELS
