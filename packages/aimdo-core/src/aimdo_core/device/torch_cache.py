"""Takes idle memory back from torch's caching allocator.

Our hooks always make room, so torch never has a reason to let go of its cache. Emptying it waits
for the device and makes the next pass allocate again, so it is done only when it seems stale.
"""

from .device import Device

# Catches a cache that looks like the working set but no longer is.
RECHECK_PASSES = 64


class CacheTrimmer:
    """Follows the passes of one model or VBAR."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._working_bytes = 0  # what the pass after the last trim left in the cache
        self._input_size = 0
        self._calibrating = False
        self._passes_since_trim = 0
        self._patience = 0
        # A backward pass has followed the last, and its cache is a part of the working set.
        self.is_training = False

    def _idle_bytes(self) -> int:
        return self._device.runtime.idle_cache_bytes(self._device.ordinal)

    def _limit_binds(self) -> bool:
        device = self._device
        return bool(device.spare_bytes() >= device.limits.vram_limit - device.info().held_bytes)

    def before_short_pass(self, page_bytes: int, input_size: int | None = None) -> None:
        """Call when some weights are kept out."""
        self._passes_since_trim += 1
        input_size = self._input_size if input_size is None else input_size
        if self._passes_since_trim >= RECHECK_PASSES or 2 * input_size < self._input_size:
            self._working_bytes = 0
        elif self.is_training:
            return
        if self._idle_bytes() <= self._working_bytes + 2 * page_bytes:
            self._patience = 0
        elif self._passes_since_trim >= self._patience and not self._limit_binds():
            self._device.runtime.empty_cache()
            # A cache that is back at once is in use between passes: try less and less often.
            self._patience = min(2 * self._patience + 1, RECHECK_PASSES)
            self._passes_since_trim = 0
            self._input_size = input_size
            self._calibrating = True

    def after_pass(self) -> None:
        self.is_training = False
        if self._calibrating:
            self._calibrating = False
            self._working_bytes = self._idle_bytes()
