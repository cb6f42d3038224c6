"""Which files this process has mapped, and where. Only Linux tells."""

import bisect
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch


class MappedRange(NamedTuple):
    begin: int
    end: int
    offset: int
    name: bytes
    shared_and_writable: bool

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.name))


def _table(name: str) -> bytes:
    return Path("/proc/self", name).read_bytes() if sys.platform == "linux" else b""


def mapped_ranges() -> list[MappedRange]:
    """In order, with the pieces of each mapping joined."""
    ranges: list[MappedRange] = []
    for line in _table("maps").splitlines():
        addresses, access, offset, _, _, *name = line.split(maxsplit=5)
        # Nobody can open what has no name.
        if not name or not name[0].startswith(b"/") or name[0].endswith(b" (deleted)"):
            continue
        begin, end = (int(address, 16) for address in addresses.split(b"-"))
        new = MappedRange(begin, end, int(offset, 16), name[0], access[1::2] == b"ws")
        old = ranges[-1] if ranges else None
        if old and (old.end, old.offset + old.end - old.begin, old.name) == (begin, *new[2:4]):
            ranges[-1] = old._replace(end=end)
        else:
            ranges.append(new)
    return ranges


def range_of(storage: torch.UntypedStorage, ranges: list[MappedRange]) -> MappedRange | None:
    if storage.device.type != "cpu" or storage.resizable():
        return None
    address = storage.data_ptr()
    index = bisect.bisect_right(ranges, address, key=lambda each: each.begin)
    found = ranges[index - 1] if index else None
    if not found or address + storage.nbytes() > found.end:
        return None
    return found if found.path.is_file() else None  # not a driver's memory


def unwritten_ranges() -> list[range]:
    """The mappings that have no page of their own, and so hold what their files do."""
    entries = re.split(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) ", _table("smaps"))[1:]
    return [
        range(int(begin, 16), int(end, 16))
        for begin, end, figures in zip(*[iter(entries)] * 3, strict=True)
        if set(re.findall(rb"(?m)^(?:Anonymous|Swap): +(\d+)", figures)) == {b"0"}
    ]
