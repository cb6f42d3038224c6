"""Spares quick passes the search for free memory, which costs decoding a few percent."""

import time

from aimdo_core.device.device import Device
from aimdo_core.memory.native_vbar import NativeVbar

# Once so many passes have changed nothing, it searches in every eighth, or after that long.
CALM_PASSES, PASSES_PER_LOOK, MOST_SECONDS = 4, 8, 0.5


class Calm:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._state: object = None
        self._passes, self._looked_at = 0, 0.0

    def is_due(self, vbar: NativeVbar) -> bool:
        """Before each pass. The figure for free memory is the last known, which costs nothing."""
        free_pages = self._device.info().free_bytes // vbar.page_bytes  # a KV cache creeps up
        now, state = time.monotonic(), (vbar.watermark(), free_pages)
        self._passes, self._state = (self._passes + 1) * (state == self._state), state
        is_skipped = self._passes > CALM_PASSES and self._passes % PASSES_PER_LOOK
        if is_skipped and now - self._looked_at < MOST_SECONDS:
            return False
        self._looked_at = now
        return True
