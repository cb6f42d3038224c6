"""Counts a cache's traffic on the device, where only those who ask for figures wait for it."""

from typing import NamedTuple

import torch

from aimdo_core.torch_compat.plain_mode import in_plain_mode

RECENT_PASSES = 16


class Traffic(NamedTuple):
    """For a pass: the mean of the recent ones."""

    read_bytes: int = 0
    missed_bytes: int = 0


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.traffic = torch.zeros(2, dtype=torch.int64, device=device)
        self._history = self.traffic.new_zeros(RECENT_PASSES + 1, 2)  # as each pass ended
        self._passes = self._taken_bytes = 0
        self.recent = Traffic()
        self.wasted_bytes = 0  # sent ahead, and not read

    @in_plain_mode
    def end_pass(self) -> None:
        self._passes += 1
        self._history[self._passes % len(self._history)] = self.traffic

    @in_plain_mode
    def take_uploaded_bytes(self) -> int:
        """Since it was last asked. Waits for the device, and brings `recent` up to date."""
        count = min(self._passes, RECENT_PASSES)
        uploaded_bytes = self.traffic.tolist()[1] + self.wasted_bytes
        history = self._history.tolist()
        then, now = (history[at % len(history)] for at in (self._passes - count, self._passes))
        self.recent = Traffic(*((b - a) // max(count, 1) for a, b in zip(then, now, strict=True)))
        before, self._taken_bytes = self._taken_bytes, uploaded_bytes
        return int(uploaded_bytes - before)
