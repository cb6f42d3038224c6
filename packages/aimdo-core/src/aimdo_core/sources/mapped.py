"""A weight that is a view of a file which someone else has mapped.

`.cuda()` would have copied it out. Left where it is, it would change when the file is overwritten,
and end the process when the file shrinks. So it stays only if we get notice of that.
"""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from functools import cached_property

import torch

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError, warn_once
from aimdo_core.base.sizes import round_down, round_up
from aimdo_core.memory.file import NO_NOTICE, File, Safety
from aimdo_core.torch_compat.internals import version_of
from aimdo_core.torch_compat.plain_tensors import bytes_of, host_bytes_at

from .address_space import MappedRange, mapped_ranges, range_of
from .ram import ALIGNMENT, Ram

_LOST = int(Safety.LOST)


class Mapping:
    """Pages that are copied aside before their file is written to, for as long as this lives."""

    def __init__(self, library: Library, where: MappedRange, storage: torch.UntypedStorage) -> None:
        self.where = where
        pages = (where.begin, where.end - where.begin, storage)
        self.file = File(library, where.path, pages)
        self.file.spare_handle()

    def check(self) -> Safety:
        safety = self.file.safety
        if safety == Safety.LOST:
            raise CheckpointError(
                f"the model's weights were mapped from {self.file.path}, which was then opened for "
                "writing, and there was no room or no time to copy them first: load the model again"
            )
        return safety


class MappedRam(Ram):
    mapping: Mapping

    def read(self) -> torch.Tensor:
        self.mapping.check()
        return super().read()

    def check_unchanged(self) -> None:
        self.mapping.check()

    def version(self) -> int:
        """The copy counts as a write, since the driver would go on reading the pages it locked."""
        safety = self.mapping.file.safety_now.value  # read at every lease, so with no call
        return version_of(self.host) + (safety if safety != _LOST else self.mapping.check())


_guarded: weakref.WeakSet[Mapping] = weakref.WeakSet()


def _guard_again_in_child() -> None:
    mappings = list(_guarded)
    ranges = mapped_ranges() if mappings else []
    for mapping in mappings:
        # A driver may keep the pages that it has locked out of a child.
        where = mapping.where
        if any(each.begin <= where.begin and where.end <= each.end for each in ranges):
            mapping.file.guard_after_fork()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_guard_again_in_child)


def _copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Aligned as the original is, for kernels that choose by that."""
    lead = storage.data_ptr() % ALIGNMENT
    with torch.inference_mode(False):
        copy = torch.empty(lead + storage.nbytes(), dtype=torch.uint8, device="cpu")
        copy[lead:].copy_(bytes_of(storage))
    sliced: torch.UntypedStorage = copy.untyped_storage()[lead:]
    return sliced


def _pages_to_guard(
    found: MappedRange, storage: torch.UntypedStorage, file_bytes: int
) -> MappedRange:
    """All of a mapping of a whole file, which any view of it keeps; or else the storage's own."""
    whole = round_up(file_bytes, mmap.PAGESIZE)
    if (found.offset, found.end - found.begin) == (0, whole):
        return found
    begin = round_down(storage.data_ptr(), mmap.PAGESIZE)
    end = round_up(storage.data_ptr() + storage.nbytes(), mmap.PAGESIZE)
    return found._replace(begin=begin, end=end, offset=found.offset + begin - found.begin)


class MappedFiles:
    """For storages that exist when it is made. It reads the system's list once, which is slow."""

    @cached_property
    def _ranges(self) -> list[MappedRange]:
        return mapped_ranges()  # none on Windows, which lets nobody write to a mapped file

    def _find(self, storage: torch.UntypedStorage) -> MappedRange | None:
        return None if storage.resizable() else range_of(storage, self._ranges)

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return self._find(storage) is not None

    def _guard(self, library: Library, storage: torch.UntypedStorage) -> Mapping | None:
        """None if it is no file's. Its file is unguarded if it should be copied into RAM."""
        found = self._find(storage)
        if not found:
            return None
        path = found.path
        file_bytes = path.stat().st_size
        if found.offset + storage.data_ptr() - found.begin + storage.nbytes() > file_bytes:
            raise CheckpointError(
                f"{path} has shrunk since the model was loaded from it: load it again"
            )
        mapping = Mapping(library, _pages_to_guard(found, storage, file_bytes), storage)
        file = mapping.file
        # Leave half of the RAM, after all that is mapped here.
        fits = 2 * (found.end - found.begin) <= library.aimdo_available_ram_bytes()
        if file.safety == Safety.UNGUARDED and not (fits or found.shared_and_writable):
            file.copy_aside()
        return mapping

    def make_safe(
        self, library: Library, storage: torch.UntypedStorage
    ) -> tuple[torch.UntypedStorage, Mapping | None]:
        """The same bytes, whatever becomes of their file; and the mapping, if they stay in it."""
        begin, size = storage.data_ptr(), storage.nbytes()
        known = (m for m in list(_guarded) if m.where.begin <= begin <= m.where.end - size)
        mapping = next(known, None) or self._guard(library, storage)
        if not mapping:
            return storage, None
        if mapping.check() == Safety.UNGUARDED:
            warn_once(
                f"weights that are mapped from {mapping.file.path.parent} are copied into RAM, "
                f"because {NO_NOTICE}. With checkpoint=, they stay in their file"
            )
            return _copy_of(storage), None
        _guarded.add(mapping)
        # Every view of this keeps the guard, as those of a state dict or a restored model do.
        return host_bytes_at(begin, size, (mapping, storage)).untyped_storage(), mapping


def ram_in(mapping: Mapping, host: torch.Tensor) -> Ram:
    ram = MappedRam(host, private=False)
    ram.mapping = mapping
    return ram
