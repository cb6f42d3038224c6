"""Which GPU vendor the installed torch was built for, read without importing it."""

import ast
import importlib.util
import sys
from pathlib import Path


def _version_fields() -> dict[str, object]:
    if "torch.version" in sys.modules:
        return vars(sys.modules["torch.version"])
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return {}
    fields: dict[str, object] = {}
    for node in ast.parse(Path(spec.origin).with_name("version.py").read_bytes()).body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
            name = node.targets[0] if isinstance(node, ast.Assign) else node.target
            fields[ast.unparse(name)] = node.value.value
    return fields


def detect_vendor() -> tuple[str | None, str]:
    """The plugin's name or None, and the reason in words. Never raises."""
    try:
        fields = _version_fields()
    except (OSError, SyntaxError, ValueError, ImportError) as error:
        return None, f"torch's version.py cannot be read ({error})"
    if not fields:
        return None, "torch is not installed"
    version = str(fields.get("__version__", ""))
    suffix = version.partition("+")[2]
    # A ROCm build may set `cuda` as well, and its nightlies have no suffix.
    for vendor, evidence in (
        ("rocm", fields.get("hip")),
        ("cuda", fields.get("cuda")),
        ("rocm", suffix.startswith("rocm")),
        ("cuda", suffix.startswith("cu")),
    ):
        if evidence:
            return vendor, f"torch {version} is built for {vendor}"
    return None, f"torch {version} is built for no GPU that aimdo knows"
