"""Which files this process has mapped, and where. Only Linux tells."""

import bisect
import os
import re
import sys
from functools import cached_property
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

    def is_still_there(self) -> bool:
        """Far quicker than reading the table again."""
        try:
            return Path(f"/proc/self/map_files/{self.begin:x}-{self.end:x}").readlink() == self.path
        except OSError:
            return False


def _table(name: str) -> bytes:
    return Path("/proc/self", name).read_bytes() if sys.platform == "linux" else b""


def _parse(line: bytes) -> MappedRange:
    addresses, access, offset, _, _, *name = line.split(maxsplit=5)
    begin, end = (int(address, 16) for address in addresses.split(b"-"))
    return MappedRange(begin, end, int(offset, 16), b"".join(name), access[1::2] == b"ws")


def _start_of(entry: bytes) -> int:
    return int(entry[: entry.index(b"-")], 16)


def _covering(entries: list[bytes], storage: torch.UntypedStorage) -> list[bytes]:
    first, last = storage.data_ptr(), storage.data_ptr() + storage.nbytes() - 1
    begin, end = (bisect.bisect_right(entries, at, key=_start_of) for at in (first, last))
    return entries[max(begin - 1, 0) : end]


class AddressSpace:
    """As it was when it was first asked. There may be many thousands of mappings, so only those
    that are asked about are parsed."""

    @cached_property
    def _lines(self) -> list[bytes]:
        return _table("maps").splitlines()

    @cached_property
    def _figures(self) -> list[bytes]:
        return re.split(rb"\n(?=[0-9a-f]+-)", _table("smaps")) if self._lines else []

    def range_of(self, storage: torch.UntypedStorage) -> MappedRange | None:
        if storage.device.type != "cpu" or storage.resizable():
            return None
        pieces = [*map(_parse, _covering(self._lines, storage))]  # advice or a lock splits one
        if len({(each.begin - each.offset, *each[3:]) for each in pieces}) != 1:
            return None
        found = pieces[0]._replace(end=pieces[-1].end)
        if not found.begin <= storage.data_ptr() <= found.end - storage.nbytes():
            return None
        # Nobody can open what has no name, and a driver's memory is no file.
        has_name = found.name.startswith(b"/") and not found.name.endswith(b" (deleted)")
        return found if has_name and found.path.is_file() else None

    def is_unwritten(self, storage: torch.UntypedStorage) -> bool:
        """Whether its mapping has no page of its own, and so holds what its file does."""
        figures = b"\n".join(_covering(self._figures, storage))
        return set(re.findall(rb"(?m)^(?:Anonymous|Swap): +(\d+)", figures)) == {b"0"}
