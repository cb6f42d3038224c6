"""Whether a file is on a disk that is fast enough to stream from."""

import contextlib
import os
import sys
from pathlib import Path

from aimdo_comfyui import _disks, _session


def fast_disk(path: str | bytes | os.PathLike[str]) -> bool | None:
    if sys.platform == "win32" and _session.lib:
        with contextlib.suppress(OSError, ValueError):
            return _disks.are_fast(_disks.disks_under(Path(os.fsdecode(path)).resolve()))
    return None
