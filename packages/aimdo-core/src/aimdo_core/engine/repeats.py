"""Asks for a larger ring where weights are used twice in a row.

Gradient checkpointing recomputes a block and then runs it backward. If the ring holds the block,
one upload serves both.
"""

from aimdo_core.backend.native import TransferInfo

# Checkpointing repeats a third of all reads. Without it a sixth are repeats, where a step turns
# round, but a larger ring saves too few of those.
READS_PER_REPEAT = 4
# What the ring gains is lost to resident weights, which then stream twice a step.
RESENT_PER_GROWTH = 4
HELD_PER_RING = 3
LEAST_GROWTH = 0.25
# As when a training run samples for a while.
CALLS_WITHOUT_REPEATS = 4


class Repeats:
    def __init__(self) -> None:
        self.ring_bytes = 0
        self._totals, self._quiet_calls = (0, 0, 0), 0

    def reconsider(self, info: TransferInfo, ring_bytes: int, resident_bytes: int) -> bool:
        """As a call begins, and so after the last one's backward pass. True if it has changed."""
        before, totals = (
            self.ring_bytes,
            (info.uploaded_bytes, info.repeated_bytes, info.resent_bytes),
        )
        uploaded, repeated, resent = (
            new - old for new, old in zip(totals, self._totals, strict=True)
        )
        is_repeating = READS_PER_REPEAT * repeated > uploaded + repeated - resent > 0
        self._totals, self._quiet_calls = totals, 0 if is_repeating else self._quiet_calls + 1
        affordable = (ring_bytes + resident_bytes) // HELD_PER_RING
        growth = min(ring_bytes, resent // RESENT_PER_GROWTH, affordable - ring_bytes)
        if is_repeating and growth > LEAST_GROWTH * ring_bytes:
            self.ring_bytes = ring_bytes + growth
        elif self._quiet_calls >= CALLS_WITHOUT_REPEATS:
            self.ring_bytes = 0
        return self.ring_bytes != before
