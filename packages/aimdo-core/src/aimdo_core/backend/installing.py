"""The commands that install our packages from wherever aimdo itself came.

Never by bare name: nothing of ours is on PyPI, and that could fetch a stranger's package.
"""

import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aimdo_core import VERSION

PARTS = ("core", "cuda", "rocm", "sim", "comfyui", "kernels")
PACKAGES = ("aimdo", *(f"aimdo-{part}" for part in PARTS))


def _origin() -> tuple[dict[str, Any], str]:
    """The installer's record of a path or URL, if there is one; and the installer's name."""
    try:
        ours = metadata.distribution("aimdo")
        record = json.loads(ours.read_text("direct_url.json") or "{}")
        return record, (ours.read_text("INSTALLER") or "").strip()
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return {}, ""


def _source(packages: list[str], record: dict[str, Any]) -> list[str] | None:
    from urllib.request import url2pathname  # slow to import, and needed only after a failure

    url = record.get("url", "")
    if "vcs_info" in record:
        commit = record["vcs_info"].get("commit_id", "HEAD")
        return [f"git+{url}@{commit}#subdirectory=packages/{package}" for package in packages]
    if not url.startswith("file:"):
        return None
    path = Path(url2pathname(urlsplit(url).path))
    if "dir_info" in record:
        siblings = [path.parent / package for package in packages]
    elif path.suffix == ".whl":
        return _from_folder(packages, path.parent) if path.exists() else None
    else:
        siblings = [path.parent / f"{each.replace('-', '_')}-{VERSION}.tar.gz" for each in packages]
    if not all(sibling.exists() for sibling in siblings):
        return None
    editable = ["-e"] if record.get("dir_info", {}).get("editable") else []
    return [word for sibling in siblings for word in (*editable, str(sibling))]


def _from_folder(packages: list[str], folder: Path) -> list[str]:
    return ["--no-index", "--find-links", str(folder), *(f"{each}=={VERSION}" for each in packages)]


def _command(packages: list[str]) -> str:
    record, installer = _origin()
    source = _source(packages, record)
    uv = ["uv", "pip", "install", "--python", sys.executable]
    pip = uv if installer == "uv" else [sys.executable, "-m", "pip", "install"]
    words = [
        *pip,
        "--force-reinstall",
        "--no-deps",
        "--no-cache-dir",  # which may hold an earlier build of the same version
        *(source or _from_folder(packages, Path("dist"))),
    ]
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    return f"run: {command}" if source else f"with aimdo's wheels in ./dist, run: {command}"


def install_command(name: str) -> str:
    """Words that end in the command that adds a plugin."""
    return _command([f"aimdo-{name}"])


def reinstall_command() -> str:
    """Likewise for all that is installed, since either side of a mismatch may be the old one."""
    return _command([package for package in PACKAGES if any(metadata.distributions(name=package))])
