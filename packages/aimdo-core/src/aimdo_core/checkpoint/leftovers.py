"""Accounts for the tensors of a checkpoint that the model has no place for."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from aimdo_core.base.errors import CheckpointError, warn_once

from .conventions import known_leftovers
from .entry import Entry
from .formats.foreign import USE_THE_LIBRARY

_OF_A_QUANTISER = re.compile(r"scale|zero|absmax|quant|\bSCB\b")


class Leftovers:
    def __init__(
        self, path: Path, module: nn.Module, unused: dict[str, Entry], used: dict[str, Entry]
    ) -> None:
        """Both are by the model's names."""
        self.path, self.used = path, used
        self.parts = dict(module.named_modules(remove_duplicate=False))
        harmless = re.compile("|".join(f"(?:{each})" for each in known_leftovers(module)))
        self.suspects = {name: entry for name, entry in unused.items() if not harmless.search(name)}

    def _belongs_to_a_weight(self, name: str, filled: set[str]) -> bool:
        """As `weight_scale` does, or anything else inside a layer that has no parts."""
        if any(name[: cut.start()] in self.used for cut in re.finditer(r"[._]", name)):
            return True
        owner = name.rpartition(".")[0]
        while owner not in self.parts:
            owner = owner.rpartition(".")[0]
        is_layer = owner in filled and next(self.parts[owner].children(), None) is None
        return is_layer and bool(owner or name == "bias" or _OF_A_QUANTISER.search(name))

    def check_harmless(self) -> None:
        filled = {name.rpartition(".")[0] for name in self.used}
        has_codes = any(
            e.dtype.itemsize == 1 and len(e.shape) > 1 and e.dtype != torch.bool
            for e in self.used.values()
        )
        for name, entry in self.suspects.items():
            is_scale = _OF_A_QUANTISER.search(name)
            if (is_scale and has_codes) or self._belongs_to_a_weight(name, filled):
                cause = (
                    "It looks like a quantiser's scale, without which the weights are wrong"
                    if is_scale
                    else "It could change the result, and its library may rename or convert it"
                )
                raise CheckpointError(
                    f"{self.path} holds {entry.extent.name!r}, which the model has no place for. "
                    f"{cause}: {USE_THE_LIBRARY}"
                )

    def likely_source(self, name: str, tensor: torch.Tensor) -> Entry | None:
        """The one that a library might rename or fuse into a tensor that the checkpoint lacks."""
        owner, numbers = name.rpartition(".")[0], re.findall(r"\d+", name)
        is_buffer = not isinstance(tensor, nn.Parameter)
        for other, entry in self.suspects.items():
            alike = entry.shape == tensor.shape and re.findall(r"\d+", other) == numbers
            if (owner and other.startswith(f"{owner}.")) or (alike and (numbers or is_buffer)):
                return entry
        return None


def report_unused(path: Path, entries: Iterable[Entry]) -> None:
    if names := [entry.extent.name for entry in entries]:
        warn_once(
            f"the model does not use {len(names)} of the tensors in {path}, such as "
            f"{', '.join(map(repr, names[:3]))}: check that it is built as the checkpoint's was"
        )
