"""Reads the index that says which safetensors file holds each tensor of a large model."""

import json
import locale
import os
from pathlib import Path, PureWindowsPath

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError
from aimdo_core.memory.file import File

from ..entry import Entry
from .safetensors import MAX_HEADER_BYTES, read_entries


def _decode(data: bytes) -> str:
    """Windows editors add a byte order mark, or save as UTF-16 or in the system's code page."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode(locale.getpreferredencoding(False) if os.name == "nt" else "cp1252")


def _read_index(path: Path) -> dict[str, str]:
    remedy = "download or save it again"
    if not path.is_file() or path.stat().st_size > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is missing, or is over 100 MB: check the path")
    try:
        index = json.loads(_decode(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}): {remedy}") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise CheckpointError(f'{path} has no "weight_map" from tensors to files: {remedy}')
    return shards


def read_shards(library: Library, index: Path) -> dict[str, Entry]:
    shards: dict[str, dict[str, Entry]] = {}
    entries = {}
    for name, shard in _read_index(index).items():
        if shard not in shards:
            relative = PureWindowsPath(shard)  # which takes either slash
            path = index.parent.joinpath(*relative.parts)
            if relative.anchor or ".." in relative.parts or not path.is_file():
                raise CheckpointError(
                    f"{index} puts {name!r} in {shard!r}, which is not a file inside its folder: "
                    "download that shard, or correct the index"
                )
            shards[shard] = read_entries(File(library, path))
        if name not in shards[shard]:
            raise CheckpointError(
                f"{index} puts {name!r} in {shard!r}, which does not hold it: "
                "download or save them again"
            )
        entries[name] = shards[shard][name]
    return entries
