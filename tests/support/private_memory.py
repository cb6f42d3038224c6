"""What this process holds that the system cannot drop, by the system's own figures."""

import ctypes
import re
import sys
import threading
from ctypes import c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import NamedTuple

MEM_COMMIT, MEM_PRIVATE, PAGE_WRITECOPY = 0x1000, 0x20000, 8


class Memory(NamedTuple):
    ram: int
    # With what might yet be written, as a copy-on-write mapping. Windows charges that at once.
    commit: int


class _Region(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        *((name, c_size_t) for name in ("begin", "view_begin")),
        ("view_access", c_uint32),
        ("size", c_size_t),
        *((name, c_uint32) for name in ("state", "access", "kind")),
    )


def _on_windows():
    """Wine keeps no commit charge, and gives the anonymous RAM as `PrivateUsage`. So this adds up
    the regions that Windows charges for."""
    kernel, region, at, commit = ctypes.windll.kernel32, _Region(), 0, 0
    while kernel.VirtualQuery(c_void_p(at), ctypes.byref(region), c_size_t(ctypes.sizeof(region))):
        is_charged = region.kind == MEM_PRIVATE or region.view_access == PAGE_WRITECOPY
        commit += region.size * (region.state == MEM_COMMIT and is_charged)
        at = region.begin + region.size
    counters = (c_size_t * 10)()  # PROCESS_MEMORY_COUNTERS_EX
    assert kernel.K32GetProcessMemoryInfo(c_void_p(-1), counters, ctypes.sizeof(counters))
    return Memory(counters[7], commit)


def _on_linux():
    status, maps = (Path("/proc/self", name).read_text() for name in ("status", "maps"))
    ram = int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) << 10
    views = re.findall(r"(?m)^(\w+)-(\w+) rw-p \S+ \S+ [1-9]", maps)
    return Memory(ram, ram + sum(int(end, 16) - int(begin, 16) for begin, end in views))


def private_memory():
    return _on_windows() if sys.platform == "win32" else _on_linux()


def growth_during(action, every_seconds=0.005):
    """Its result, and how much more memory the process held at the most, and afterwards."""
    seen, done = [], threading.Event()

    def sample():
        while not done.wait(every_seconds):
            seen.append(private_memory())

    (thread := threading.Thread(target=sample)).start()
    before = private_memory()
    try:
        result = action()
    finally:
        done.set()
        thread.join()
    after = private_memory()
    peak = map(max, after, *seen)
    return result, *(Memory(*map(int.__sub__, each, before)) for each in (peak, after))
