"""Gives a process only so much RAM, page cache included, as a small machine would. Linux only."""

import errno
import os
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
PARENT = "BENCHMARK_CGROUP"
EMPTYING_SECONDS = 10  # a process that held gigabytes takes a while to leave its group


def _own_group():
    """Returns its folder, and the files that limit a child's RAM and keep it from swapping."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controllers: path.lstrip("/") for _, controllers, path in lines}
    if "memory" in paths:
        return ROOT / "memory" / paths["memory"], "memory.limit_in_bytes", "memory.swappiness"
    return ROOT / paths[""], "memory.max", "memory.swap.max"


def _remove(group):
    deadline = time.monotonic() + EMPTYING_SECONDS
    while True:
        try:
            return group.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


@contextmanager
def limited_to(ram_bytes):
    """Yields what to put before a command. The group is a child of ours, so our limits hold too.

    Under cgroup v2 only the root may have both processes and such a child. So the variable may name
    another parent."""
    parent, limit, swap = _own_group()
    parent = Path(os.getenv(PARENT, parent))
    try:
        controllers = parent / "cgroup.subtree_control"
        if controllers.exists() and "memory" not in controllers.read_text().split():
            controllers.write_text("+memory")
        group = Path(tempfile.mkdtemp(prefix="aimdo-", dir=parent))
    except OSError as error:
        sys.exit(
            f"No memory control group can be made in {parent}: {error.strerror}. Run as root, and "
            f"under cgroup v2 set {PARENT} to a group that has no processes of its own."
        )
    try:
        (group / limit).write_text(str(ram_bytes))
        with suppress(OSError):  # a kernel without swap has no such file
            (group / swap).write_text("0")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        _remove(group)


def uncache(folder):
    """What another group has read or written stays in RAM at that group's cost."""
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def room_for_files():
    """This process's group's limit, less all that it holds besides the page cache."""
    group, limit, _ = _own_group()
    usage = "memory.current" if limit == "memory.max" else "memory.usage_in_bytes"
    figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cached = int(figures["active_file"]) + int(figures["inactive_file"])
    return int((group / limit).read_text()) - int((group / usage).read_text()) + cached
