"""The ordinary tensors that weights are widened into.

One is kept for each stream while it is in use: allocating afresh would cost the host more than all
the rest of a lease, since a new address needs a new tensor in the weight's likeness.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Room(NamedTuple):
    address: int
    size: int
    tensor: torch.Tensor


class Rooms:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: dict[int, Room] = {}
        self._used = False

    def take(self, stream: int, size: int) -> Room:
        self._used = True
        room = self._free.pop(stream, None)
        if room and room.size >= size:
            return room
        import torch

        del room
        tensor = torch.empty(size, dtype=torch.uint8, device=self._device)
        return Room(tensor.data_ptr(), size, tensor)

    def give_back(self, stream: int, room: Room) -> None:
        """Work on that stream may still be reading it."""
        if self._free.setdefault(stream, room).size < room.size:
            self._free[stream] = room

    def drop_if_unused(self) -> None:
        """Since the last call."""
        if not self._used:
            self._free.clear()
        self._used = False
