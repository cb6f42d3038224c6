"""Finds the tensors of a checkpoint: one safetensors file, a sharded index, or a model's folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import ArgumentTypeError, CheckpointError
from aimdo_core.memory.file import File

from .entry import Entry
from .formats.safetensors import read_entries
from .formats.shard_index import read_shards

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


def open_checkpoint(library: Library, path: Path) -> Checkpoint:
    try:
        path = _choose_in(path) if path.is_dir() else path
        if path.suffix.lower() == ".json":
            return Checkpoint(path, read_shards(library, path))
        return Checkpoint(path, read_entries(File(library, path)))
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}. Check the path.") from None
