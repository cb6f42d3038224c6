"""What programs do to files."""

import subprocess
import sys
from contextlib import contextmanager


def gives_notice(folder):
    if sys.platform != "linux":
        return False
    import fcntl

    (folder / "probe").touch()
    with (folder / "probe").open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            return False
    return True


@contextmanager
def without_notice(path):
    """For whoever opens it meanwhile: no lease is granted, as on most network file systems."""
    with path.open("r+b"):
        yield


def in_shell(script, *paths):
    """So that aimdo cannot hear of it from Python."""
    subprocess.run(["sh", "-c", script, *paths], check=True)


@contextmanager
def limited(kind, value):
    import resource

    before = resource.getrlimit(getattr(resource, kind))
    resource.setrlimit(getattr(resource, kind), (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(getattr(resource, kind), before)
