"""Reads the index that says which safetensors file holds each tensor of a large model."""

import json
import locale
import os
from pathlib import Path, PureWindowsPath

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError

from ..entry import Entry
from . import foreign
from .safetensors import MAX_HEADER_BYTES, read_entries

# An index has three. Each would take a hundred bytes to parse.
MAX_CONTAINERS = 100_000


def _decode(data: bytes) -> str:
    """Windows editors add a byte order mark, or save as UTF-16 or in the system's code page."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode(locale.getpreferredencoding(False) if os.name == "nt" else "cp1252")


def read_index(path: Path) -> dict[str, str]:
    remedy = "download or save it again"
    if not path.is_file() or path.stat().st_size > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is missing, or is over 100 MB: check the path")
    if message := foreign.describe(path):
        raise CheckpointError(message)
    data = path.read_bytes()
    try:
        too_many = data.count(b"{") + data.count(b"[") > MAX_CONTAINERS
        index = None if too_many else json.loads(_decode(data))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}): {remedy}") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise CheckpointError(
            f'{path} has no "weight_map" from tensors to files: '
            "pass the model's folder, or if this is its index, " + remedy
        )
    return shards


def read_shards(library: Library, index: Path) -> dict[str, Entry]:
    shards: dict[str, dict[str, Entry]] = {}
    entries = {}
    for name, shard in read_index(index).items():
        if shard not in shards:
            relative = PureWindowsPath(shard)  # which takes either slash
            path = index.parent.joinpath(*relative.parts)
            if relative.anchor or ".." in relative.parts or not path.is_file():
                raise CheckpointError(
                    f"{index} puts {name!r} in {shard!r}, which is not a file inside its folder: "
                    "download that shard, or correct the index"
                )
            shards[shard] = read_entries(library, path)
        if name not in shards[shard]:
            raise CheckpointError(
                f"{index} puts {name!r} in {shard!r}, which does not hold it: "
                "download or save them again"
            )
        entries[name] = shards[shard][name]
    # The libraries take all that is in a shard, whatever the index says.
    for shard, held in shards.items():
        for name, entry in held.items():
            first = entries.setdefault(name, entry)
            if first is not entry and not (
                first.dtype == entry.dtype and first.gives_the_same(entry, entry.dtype)
            ):
                raise CheckpointError(
                    f"{index} has shards with different values for {name!r}, {shard!r} and "
                    f"{first.extent.file.path.name!r}: download or save them again"
                )
    return entries
