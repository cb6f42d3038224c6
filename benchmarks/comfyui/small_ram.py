"""Run by ComfyUI as it starts. It asks psutil for the RAM, which knows of no control group, and
would page-lock until it was killed. So psutil answers as on a machine of MACHINE_RAM_GIB."""

import os

import psutil

_stock = psutil.virtual_memory


def _virtual_memory():
    """The page cache counts as available, as it does to Linux."""
    total = int(float(os.environ["MACHINE_RAM_GIB"]) * 2**30)
    with open("/proc/self/status") as status:  # noqa: PTH123
        held = sum(1024 * int(line.split()[1]) for line in status if line.startswith(HELD))
    return _stock()._replace(total=total, available=max(0, total - held - RESERVE_BYTES))


HELD = ("RssAnon", "RssShmem")
RESERVE_BYTES = 1 << 30  # for the benchmark's worker, and the kernel's tables
if "MACHINE_RAM_GIB" in os.environ:
    psutil.virtual_memory = _virtual_memory
