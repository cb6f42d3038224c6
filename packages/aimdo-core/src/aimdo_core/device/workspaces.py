"""The ordinary tensors that weights are unpacked into.

One is kept for each stream while it is in use: allocating afresh would cost the host more than all
the rest of a lease, since a new address needs a new tensor in the weight's likeness.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class _Thread(threading.local):
    in_graph_pool = False  # where nothing may be allocated that outlasts its operator
    in_compiled_call = False  # which may capture a graph


allocating = _Thread()


class Workspace(NamedTuple):
    address: int
    size: int
    tensor: torch.Tensor


class Workspaces:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: dict[int, Workspace] = {}  # by their streams
        self._used = False

    def take(self, stream: int, size: int) -> Workspace:
        self._used = True
        workspace = self._free.pop(stream, None)
        if workspace and workspace.size >= size:
            return workspace
        import torch

        del workspace
        tensor = torch.empty(size, dtype=torch.uint8, device=self._device)
        return Workspace(tensor.data_ptr(), size, tensor)

    def fill_again(
        self, fill: Callable[[], object], stream: int, place: tuple[int, int]
    ) -> Workspace | None:
        """Takes the one with that address and size, if it is free, and calls `fill`."""
        self._used, workspace = True, self._free.pop(stream, None)
        if workspace and workspace[:2] == place:
            fill()
            return workspace
        if workspace:
            self._free[stream] = workspace
        return None

    def give_back(self, stream: int, workspace: Workspace) -> None:
        """Work on that stream may still be reading it."""
        if self._free.setdefault(stream, workspace).size < workspace.size:
            self._free[stream] = workspace

    def drop(self) -> None:
        """For when allocations begin or cease to come from a graph's private pool."""
        self._free.clear()

    def drop_if_unused(self) -> None:
        """Since the last call."""
        if not self._used:
            self._free.clear()
        self._used = False
