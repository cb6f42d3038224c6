"""Notices when the weights that stream are used more often than some that stay.

In a model that uses every weight once a pass, none is. With routed experts, a shared layer or an
encoder that runs once for many tokens, a new layout pays.
"""

from collections.abc import Sequence

from .segment import Segment

WINDOW_PASSES = 4
HEAT_KEPT_PER_WINDOW = 0.9
# Weights within this share of the hottest among them count as equally hot.
TIER_SPREAD = 0.7
# Smaller savings than this share of what streams are taken for chance.
LEAST_GAIN = 0.1


def tiers(heats: Sequence[float]) -> list[int]:
    """Numbers each weight's tier, from 0 for the hottest."""
    numbers: dict[float, int] = {}
    tier, hottest = 0, max(heats, default=0.0)
    for heat in sorted(set(heats), reverse=True):
        if heat < TIER_SPREAD * hottest:
            tier, hottest = tier + 1, heat
        numbers[heat] = tier
    return [numbers[heat] for heat in heats]


class Reuse:
    """Picks favourites from the past, and judges them on what comes after, so that luck in the
    routing does not look like a gain."""

    def __init__(self) -> None:
        self.passes = 0
        self._favourites: set[int] = set()
        self._savings = 0.0  # the uploads that keeping them would have spared

    def forget_favourites(self) -> None:
        self._favourites, self._savings = set(), 0.0

    def new_layout_pays(self, segments: Sequence[Segment], watermark: int) -> bool:
        """Ends a window. True once the savings would have paid for uploading all that stays."""
        staying = {id(each) for each in segments if each.offset + each.resident_bytes <= watermark}
        now = then = 0
        for segment in segments:
            moved = 0 if segment.is_embedding else segment.uses * segment.resident_bytes
            now += 0 if id(segment) in staying else moved
            then += 0 if id(segment) in self._favourites else moved
            segment.heat = HEAT_KEPT_PER_WINDOW * segment.heat + moved / segment.resident_bytes
            segment.uses = 0
        self._savings = max(0.0, self._savings + (1 - LEAST_GAIN) * now - then)

        held = room = sum(s.resident_bytes for s in segments if s.heat and id(s) in staying)
        ranks = zip(tiers([segment.heat for segment in segments]), segments, strict=True)
        self._favourites = set()
        for _, segment in sorted(ranks, key=lambda rank: (rank[0], id(rank[1]) not in staying)):
            room -= segment.resident_bytes
            if room < 0:
                break
            self._favourites.add(id(segment))
        return self._savings > held
