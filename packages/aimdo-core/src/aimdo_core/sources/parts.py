"""Cuts and joins sources that are in files, or are derived from those, without reading them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from aimdo_core.memory.file import JoinedFile, Run

from .derived import Derived
from .extent import Extent
from .source import Source

# Shorter ones, as from interleaving two weights' rows, would be slow to read.
LEAST_RUN_BYTES = 4096


def cut(runs: Sequence[Run], begin: int, end: int) -> list[Run]:
    """Those bytes of them all, end to end."""
    pieces, at = [], 0
    for file, offset, size in runs:
        first, last = max(begin, at), min(end, at + size)
        if first < last:
            pieces.append(Run(file, offset + first - at, last - first))
        at += size
    return pieces


def merged_runs(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        last = merged[-1] if merged else None
        if last and last.file is run.file and last.offset + last.size == run.offset:
            merged[-1] = last._replace(size=last.size + run.size)
        else:
            merged.append(run)
    return merged


def extent_over(name: str, runs: Sequence[Run], misalignment: int = 0) -> Extent:
    if len(runs) == 1:
        return Extent(runs[0].file, name, runs[0].offset, runs[0].size, misalignment)
    joined = JoinedFile(runs)
    return Extent(joined, name, 0, joined.size)


def interleaved(shares: Sequence[Sequence[Run]], rounds: int) -> list[Run] | None:
    """Each gives its next part in each round."""
    sizes = [sum(run.size for run in runs) // rounds for runs in shares]
    if min(sizes) < LEAST_RUN_BYTES:
        return None
    return merged_runs(
        run
        for index in range(rounds)
        for runs, size in zip(shares, sizes, strict=True)
        for run in cut(runs, index * size, (index + 1) * size)
    )


def runs_of(extent: Extent) -> list[Run]:
    if isinstance(extent.file, JoinedFile):
        return cut(extent.file.runs, extent.offset, extent.offset + extent.size)
    return [Run(extent.file, extent.offset, extent.size)]


def part_of(source: Source, begin: int, end: int) -> Source | None:
    if isinstance(source, Extent):
        return replace(source, offset=source.offset + begin, size=end - begin, misalignment=0)
    if not isinstance(source, Derived) or begin % source.block.size or end % source.block.size:
        return None
    stored = part_of(source.stored, source.stored_bytes_for(begin), source.stored_bytes_for(end))
    return stored and source.of(stored)


def joined(sources: Sequence[Source], rounds: int) -> Source | None:
    """Of those that are derived alike."""
    first, shares = sources[0], []
    if not isinstance(first, Derived):
        return None
    for each in sources:
        is_alike = isinstance(each, Derived) and each.derive == first.derive
        if not (is_alike and isinstance(each, Derived) and isinstance(each.stored, Extent)):
            return None
        if each.block != first.block or not each.splits_into(rounds):
            return None
        shares.append(runs_of(each.stored))
    runs = interleaved(shares, rounds)
    return first.of(extent_over("a weight", runs)) if runs else None
