"""The command that installs a plugin from wherever aimdo itself came.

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


def _origin() -> tuple[dict[str, Any], str]:
    """The installer's record of a path or URL, if there is one; and the installer's name."""
    try:
        ours = metadata.distribution("aimdo")
        record = json.loads(ours.read_text("direct_url.json") or "{}")
        return record, (ours.read_text("INSTALLER") or "").strip()
    except (metadata.PackageNotFoundError, OSError, ValueError):
        return {}, ""


def _source(package: str, record: dict[str, Any]) -> list[str] | None:
    from urllib.request import url2pathname  # slow to import, and needed only after a failure

    url = record.get("url", "")
    if "vcs_info" in record:
        commit = record["vcs_info"].get("commit_id", "HEAD")
        return [f"git+{url}@{commit}#subdirectory=packages/{package}"]
    if not url.startswith("file:"):
        return None
    path = Path(url2pathname(urlsplit(url).path))
    if "dir_info" in record:
        sibling = path.parent / package
    elif path.suffix == ".whl":
        return _from_folder(package, path.parent) if path.exists() else None
    else:
        sibling = path.parent / f"{package.replace('-', '_')}-{VERSION}.tar.gz"
    return [str(sibling)] if sibling.exists() else None


def _from_folder(package: str, folder: Path) -> list[str]:
    return ["--no-index", "--find-links", str(folder), f"{package}=={VERSION}"]


def install_command(name: str) -> str:
    """Words that end in the command, which also replaces a plugin that is there."""
    package = f"aimdo-{name}"
    record, installer = _origin()
    source = _source(package, record)
    uv = ["uv", "pip", "install", "--python", sys.executable]
    pip = uv if installer == "uv" else [sys.executable, "-m", "pip", "install"]
    words = [
        *pip,
        "--force-reinstall",
        "--no-deps",
        *(source or _from_folder(package, Path("dist"))),
    ]
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    return f"run: {command}" if source else f"with aimdo's wheels in ./dist, run: {command}"
