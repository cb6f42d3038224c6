"""Finds the tensors of a checkpoint: one safetensors file, a sharded index, or a model's folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import ArgumentTypeError, CheckpointError, warn_once

from .conventions import TRANSFORMERS_FILES, usual_files
from .entry import Entry
from .formats import foreign
from .formats.safetensors import read_entries
from .formats.shard_index import read_index, read_shards

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_VARIANT_INDEX = re.compile(r".*\.safetensors\.(index\..+|.+\.index)\.json")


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


def _unusual_candidates(folder: Path, names: list[str]) -> list[str]:
    files = [name for name in names if name.lower().endswith(SUFFIX)]
    if indexes := [name for name in names if name.lower().endswith(INDEX_SUFFIX)]:
        # One of the same stem is from another time, and nothing says which is meant.
        return indexes + [name for name in files if f"{name}.index.json" in indexes]
    indexes = [name for name in names if _VARIANT_INDEX.fullmatch(name.lower())]
    shards = {shard for index in indexes for shard in read_index(folder / index).values()}
    return indexes + [name for name in files if name not in shards]


def _choose_usual(folder: Path, names: list[str], preferred: Sequence[str]) -> Path | None:
    found = [name for name in preferred if name in names]
    if not found:
        return None
    if found[0] in TRANSFORMERS_FILES and "adapter_config.json" in names:
        raise CheckpointError(
            f"{folder} holds an adapter too, which transformers would apply: "
            f"{foreign.USE_THE_LIBRARY}. To do without the adapter, pass the path of {found[0]}."
        )
    if found[1:]:
        warn_once(
            f"{folder} holds both {found[0]} and {found[1]}. The first is read, as the model's "
            "library would: if that is the older one, pass the other's path"
        )
    return folder / found[0]


def _choose_in(folder: Path, preferred: Sequence[str]) -> Path:
    # macOS writes a "._" file beside each that it copies to another system's disk.
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("._"))
    if usual := _choose_usual(folder, names, preferred):
        return usual
    candidates = _unusual_candidates(folder, names)
    if len(candidates) == 1:
        return folder / candidates[0]
    others = [folder / name for name in names if foreign.holds_weights(name)]
    others = [path for path in others if path.is_file()]
    if not candidates and others:
        largest = max(others, key=lambda path: path.stat().st_size)
        if message := foreign.describe(largest):
            raise CheckpointError(f"{folder} holds no safetensors file. {message}")
    held = f"several checkpoints ({', '.join(candidates[:4])})" if candidates else "none"
    raise CheckpointError(
        f"{folder} should hold one safetensors file or index, but holds {held}: "
        "pass the path of the one that you mean"
    )


def open_checkpoint(library: Library, path: Path, model: object = None) -> Checkpoint:
    """In a folder, it is the one that the model's library would choose."""
    try:
        path = _choose_in(path, usual_files(model)) if path.is_dir() else path
        if path.suffix.lower() == ".json":
            return Checkpoint(path, read_shards(library, path))
        return Checkpoint(path, read_entries(library, path))
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}. Check the path.") from None
