"""Sends the slices that the next stack is likely to miss, while the bus would be idle.

They go to spare memory and not to the cache, and the sending stops as soon as that stack is asked.
So a wrong guess costs next to nothing. Everything here needs the cache's lock.
"""

from collections.abc import Sequence
from itertools import zip_longest

from aimdo_core.device.device import Device

from .reference import Kernels
from .sending import side_stream_of
from .table import GUESSES, TILE_BYTES, Entries, Requests, Spare, tiles_in

# The bus brings less than this while one layer computes.
MOST_SPARE_BYTES, STACKS_PER_SPARE = 1024 * TILE_BYTES, 128


class Guesses:
    def __init__(self, device: Device, kernels: Kernels, stacks: Sequence[Entries]) -> None:
        """They are in the order of their use."""
        self._device, self._kernels, home = device, kernels, kernels.table_device
        most = min(
            MOST_SPARE_BYTES, sum(s.slices * s.row_bytes for s in stacks) // STACKS_PER_SPARE
        )
        wanted = GUESSES * max(tiles_in(each.row_bytes) for each in stacks)
        self._spare = Spare(min(wanted, most // TILE_BYTES), home)
        self.requests = {
            each: Requests(each.slices, following.slices if following else 0, home)
            for each, following in zip_longest(stacks, stacks[1:])
        }
        with side_stream_of(device)():
            self._side = device.current_stream()
        self.pay = False  # outside a graph, where they cost the host time too
        # The stack that is being sent to, or None if that is out of date: in a capture, and not.
        self._under_way: dict[bool, Entries | None] = {}

    def send(
        self,
        entries: Entries,
        following: Entries,
        count: int,
        host: int,
        stream: int,
        captured: bool,
    ) -> None:
        """After `entries` has gathered that many rows."""
        # torch has only a few streams to hand out, and on the caller's nothing would stop it.
        if self._spare.room and not (stream and stream == self._side):
            self._under_way[captured] = None  # in case this is cut short
            self._device.order_streams(self._side, stream)
            requests = self.requests[entries], self.requests[following]
            self._kernels.guess(*requests, following, count, host, self._spare, self._side)
            self._under_way[captured] = following

    def arrive(self, stream: int, captured: bool, entries: Entries | None = None) -> Spare | None:
        """Before a gather, a graph's launch and a capture's end. Returns what has been sent, if
        that is for those."""
        if captured not in self._under_way:
            return None
        try:
            self._device.order_streams(stream, self._side)
        finally:  # or a capture that has failed would fail the next
            wanted = self._under_way.pop(captured)
        return self._spare if wanted is entries else None

    def forget(self) -> None:
        """What has been sent may be out of date."""
        self._under_way = dict.fromkeys(self._under_way)
