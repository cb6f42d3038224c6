"""Puts other tensors in the places of a module's."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from aimdo_core.base.errors import UsageError
from aimdo_core.tensor.identity import swap_tensor, wrap_like
from aimdo_core.torch_compat.internals import own_buffers, own_parameters


class _Place(NamedTuple):
    part: nn.Module
    table: Callable[[nn.Module], dict[str, Any]]
    name: str


class Replacer:
    """It looks through the module once, and not for each tensor."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @cached_property
    def _places(self) -> dict[int, list[_Place]]:
        places = defaultdict(list)
        for part in self._module.modules():
            for table in (own_parameters, own_buffers):
                for name, held in table(part).items():
                    places[id(held)].append(_Place(part, table, name))
        return places

    def replace(self, changes: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """As `Module.to`: a parameter changes in place, and a buffer gives way to a new one."""
        for tensor, values in changes:
            replacement = wrap_like(tensor, values)
            if not isinstance(tensor, nn.Parameter):
                self._put(replacement, tensor)
            elif not swap_tensor(tensor, replacement):
                raise UsageError(
                    "a parameter cannot be moved while autocast has a copy of it on another "
                    "thread: let that block end first"
                )

    def _holders(self, tensor: torch.Tensor) -> list[_Place]:
        places = self._places.get(id(tensor), [])
        return [each for each in places if each.table(each.part).get(each.name) is tensor]

    def _put(self, replacement: torch.Tensor, tensor: torch.Tensor) -> None:
        if not self._holders(tensor):  # it has come since
            del self._places
        self._places[id(replacement)] = holders = self._holders(tensor)
        for part, table, name in holders:
            table(part)[name] = replacement
