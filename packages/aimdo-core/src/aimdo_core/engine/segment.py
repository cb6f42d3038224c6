"""The unit of residency: a run of a weight's bytes that stays or streams as one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aimdo_core.sources.source import Source

from .lease import Slot

if TYPE_CHECKING:
    from aimdo_core.experts.cached_stack import CachedStack

# Below this many rows a product takes as long as reading its weight: GPUs do a few hundred
# operations in the time that they read a byte.
MEMORY_BOUND_ROWS = 200


class Segment:
    """Its weight keeps it alive, and its model holds it weakly."""

    __slots__ = (
        "__weakref__", "cached", "dense_passes", "goes_last", "heat", "in_model", "index",
        "is_embedding", "is_oversize", "name", "offset", "packable", "seen_version", "size",
        "slices", "slot", "source", "stays_whole", "uses", "work",
    )  # fmt: skip

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.size = name, source.size
        self.source, self.seen_version = source, source.version()
        self.in_model = False
        self.packable = False  # it is bfloat16, and has not been found unfit
        self.is_embedding = False  # it is an embedding table, of which only rows have been read
        self.is_oversize = False  # see oversize.py
        self.goes_last = False  # it is read only to derive another, which saves more by staying
        self.work = 0.0  # relative compute time in the model's first pass
        self.uses = 0  # since the model last counted them
        self.heat = 0.0  # the uses before that, fading
        self.index = self.offset = 0  # in its placement
        self.slot: Slot | None = None
        self.slices = 0  # if it is a stack of large matrices
        self.cached: CachedStack | None = None  # in place of a slot, while it is held by the slice
        self.dense_passes = 0  # in a row, that have read nearly all of its slices
        self.stays_whole = False  # a pass has taken its raw pointer, or routing would not pay

    @property
    def stored_bytes(self) -> int:
        return self.source.stored_bytes

    @property
    def resident_bytes(self) -> int:
        return self.source.resident_bytes

    def change_source(self, source: Source) -> None:
        """Needs the lock, and no slot to be reading the old one."""
        self.source, self.seen_version = source, source.version()

    def work_for(self, rows: int) -> int:
        """That of applying it to so many vectors."""
        return self.size * max(rows, MEMORY_BOUND_ROWS)
