"""Finds the tensors of a checkpoint: one safetensors file, a sharded index, or a model's folder."""

import json
import locale
import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import ArgumentTypeError, CheckpointError
from aimdo_core.memory.file import File

from .formats.safetensors import MAX_HEADER_BYTES, Entry, read_entries

INDEX_SUFFIX = ".safetensors.index.json"
# What transformers and diffusers load, when a folder holds variants too.
USUAL_STEMS = ("model", "diffusion_pytorch_model")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    entries: dict[str, Entry]


def path_of(checkpoint: object) -> Path:
    if not isinstance(checkpoint, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(
            f"checkpoint cannot be a {type(checkpoint).__name__}: pass the path of a safetensors "
            "file, of its index, or of a model's folder"
        )
    return Path(os.path.expanduser(os.fsdecode(checkpoint)))  # noqa: PTH111  # it cannot raise


def _choose_in(folder: Path) -> Path:
    names = sorted(path.name for path in folder.iterdir())
    usual = [stem + end for stem in USUAL_STEMS for end in (".safetensors", INDEX_SUFFIX)]
    candidates = (
        [name for name in usual if name in names][:1]
        or [name for name in names if name.endswith(INDEX_SUFFIX)]
        or [name for name in names if name.endswith(".safetensors")]
    )
    if len(candidates) != 1:
        held = f"several checkpoints ({', '.join(candidates[:4])})" if candidates else "none"
        raise CheckpointError(
            f"{folder} should hold one safetensors file or index, but holds {held}: "
            "pass the path of the one that you mean"
        )
    return folder / candidates[0]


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


def _read_shards(library: Library, index: Path) -> dict[str, Entry]:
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


def open_checkpoint(library: Library, path: Path) -> Checkpoint:
    try:
        path = _choose_in(path) if path.is_dir() else path
        if path.suffix.lower() == ".json":
            return Checkpoint(path, _read_shards(library, path))
        return Checkpoint(path, read_entries(File(library, path)))
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}. Check the path.") from None
