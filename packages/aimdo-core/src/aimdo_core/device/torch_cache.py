"""Takes idle memory back from torch's caching allocator.

Our hooks always make room, so torch never has a reason to let go of its cache. Emptying it waits
for the device and makes the next pass allocate again, so it is done only when it seems stale.

A cache that has grown by itself is in many blocks, each for one size of tensor: FLUX's takes over
twice what a pass ever holds. In one block, tensors of all sizes take turns with the same memory.
"""

from contextlib import suppress

from .device import Device

# Catches a cache that looks like the working set but no longer is.
RECHECK_PASSES = 64
# Finding a block's size again moves weights out and in, so that is rarer.
RECHECKS_PER_BLOCK = 16
# A short job would not repay the tries.
PASSES_BEFORE_A_BLOCK, BLOCK_TRIES = 6, 3
# A block is tried for a cache of so many pages, and kept if it saves that share of it.
LEAST_CACHE_PAGES, LEAST_SAVING = 8, 0.1
# A try may take half as much again, which must be weights' memory and never spill a tensor.
WEIGHTS_PER_CACHE = 2


class BlockSearch:
    """For the size of one block that serves a whole pass. Only trying shows it: torch's own figure
    for the peak is the program's, and resetting it would change what that reports."""

    def __init__(self) -> None:
        self.size, self._unjoined_bytes = 0, 0
        self._reserved_by_size: dict[int, float] = {}
        self.has_ended = False

    def note_pass(self, reserved_bytes: int, idle_bytes: int, *, has_grown: bool) -> None:
        """One that began with a block of `size`, or with none. Chooses the next size."""
        tried, is_first = self._reserved_by_size, not self.size
        tried[self.size] = reserved_bytes - is_first * LEAST_SAVING * idle_bytes
        self._unjoined_bytes = self._unjoined_bytes or idle_bytes
        self.has_ended = not (is_first or has_grown) or len(tried) > BLOCK_TRIES
        larger = (self.size + min(idle_bytes, self._unjoined_bytes)) // 2
        self.size = min(tried, key=tried.__getitem__) if self.has_ended else larger


class CacheTrimmer:
    """Follows the passes of one model or VBAR."""

    def __init__(self, device: Device, *, joins_blocks: bool = False) -> None:
        self._device, self._joins_blocks, self._block = device, joins_blocks, BlockSearch()
        self._working_bytes = 0  # what the pass after the last trim left in the cache
        self._reserved_bytes = 0  # just after that trim, if it left a block
        self._input_size = 0
        self._calibrating = False
        self._passes_since_trim = 0
        self._patience = 0
        # A backward pass has followed the last, and its cache is a part of the working set.
        self.is_training = False

    def _idle_bytes(self) -> int:
        return self._device.runtime.idle_cache_bytes(self._device.ordinal)

    def _all_bytes(self) -> int:
        return self._device.runtime.reserved_bytes(self._device.ordinal)

    def _limit_binds(self) -> bool:
        device = self._device
        return bool(device.spare_bytes() >= device.limits.vram_limit - device.info().held_bytes)

    def before_short_pass(self, page_bytes: int, input_size: int | None = None) -> None:
        """Call when some weights are kept out."""
        self._passes_since_trim += 1
        input_size = self._input_size if input_size is None else input_size
        recheck_passes = RECHECK_PASSES * (RECHECKS_PER_BLOCK if self._block.size else 1)
        if self._passes_since_trim >= recheck_passes or 2 * input_size < self._input_size:
            self.recheck()
        elif self.is_training:
            return
        if self._block.size and self._all_bytes() < self._reserved_bytes:  # others have emptied it
            self._trim(input_size)
        elif (idle_bytes := self._idle_bytes()) <= self._working_bytes + 2 * page_bytes:
            self._patience = 0
            if self._may_try_a_block(idle_bytes, page_bytes):
                self._try_a_block(page_bytes, input_size)
        elif self._passes_since_trim >= self._patience and not self._limit_binds():
            # A cache that is back at once is in use between passes: try less and less often.
            self._patience = min(2 * self._patience + 1, RECHECK_PASSES)
            self._trim(input_size)

    def recheck(self) -> None:
        """Passes may now need less than those that it has seen."""
        self._working_bytes = 0
        self._block = BlockSearch() if self._block.size else self._block

    def _may_try_a_block(self, idle_bytes: int, page_bytes: int) -> bool:
        device, block = self._device, self._block
        if block.has_ended or block.size:
            return not block.has_ended
        return (
            self._joins_blocks
            and self._passes_since_trim >= PASSES_BEFORE_A_BLOCK
            and LEAST_CACHE_PAGES * page_bytes <= idle_bytes
            and WEIGHTS_PER_CACHE * idle_bytes <= device.info().held_bytes
            and device.limits.spill  # a tensor that lasts keeps the whole block from being freed
            and not self._limit_binds()
        )

    def _try_a_block(self, page_bytes: int, input_size: int) -> None:
        self._device.workspaces.drop()
        size, all_bytes = self._block.size, self._all_bytes()
        has_grown = all_bytes > self._reserved_bytes + page_bytes
        self._block.note_pass(all_bytes, self._idle_bytes(), has_grown=has_grown)
        if self._block.size != size:
            self._trim(input_size)

    def _trim(self, input_size: int) -> None:
        if size := self._block.size:
            self._device.workspaces.drop()
        self._device.runtime.empty_cache()
        if size:
            if 2 * self._idle_bytes() < size:  # or the last is still there
                cache_a_block(self._device, size)
            self._reserved_bytes = self._all_bytes()
        self._passes_since_trim, self._input_size, self._calibrating = 0, input_size, True

    def after_pass(self) -> None:
        self.is_training = False
        if self._calibrating:
            self._calibrating = False
            self._working_bytes = self._idle_bytes()


def cache_a_block(device: Device, size: int) -> None:
    import torch

    from aimdo_core.torch_compat.plain_mode import in_plain_mode

    with suppress(torch.OutOfMemoryError):
        in_plain_mode(torch.empty)(size, dtype=torch.uint8, device=device.torch_device)
