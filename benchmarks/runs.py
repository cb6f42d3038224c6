"""What one worker measures, and its name."""

from pathlib import Path
from typing import NamedTuple

ALLOCATORS = {
    "native": "backend:native",
    "async": "backend:cudaMallocAsync",
    "expandable": "expandable_segments:True",
}
THIRD = "third"  # a card that leaves a third of what the plain run's activations took
NAMED_CARDS = {"whole": 0, THIRD: THIRD}
PROBES = {path.stem for path in Path(__file__).with_name("probes").glob("*.py")}


class Run(NamedTuple):
    workload: str  # "module.function", in workloads/ or probes/
    offloader: str
    card_gib: int | str  # 0 for the whole card, or THIRD
    allocator: str = ""  # torch's or ComfyUI's default, unless one is named

    @classmethod
    def parse(cls, name):
        workload, offloader, card, *allocator = name.split("/", 3)
        if not set(allocator) <= set(ALLOCATORS):
            raise ValueError(f"the allocators are {', '.join(ALLOCATORS)}")
        card_gib = NAMED_CARDS[card] if card in NAMED_CARDS else int(card)
        return cls(workload, offloader, card_gib, *allocator)

    def __str__(self):
        parts = (self.workload, self.offloader, str(self.card_gib or "whole"), self.allocator)
        return "/".join(filter(None, parts))

    @property
    def family(self):
        return self.workload.partition(".")[0]

    @property
    def is_ours(self):
        return self.offloader.startswith("aimdo")

    @property
    def is_peer(self):
        return not self.is_ours and self.offloader != "plain"

    @property
    def times_itself(self):
        """Its function returns figures, and not a model for the worker to time."""
        return self.family in {*PROBES, "comfyui"} or self.offloader == "llama.cpp"

    @property
    def plain(self):
        """The same workload with the whole card and no offloader. A probe has none."""
        return None if self.family in PROBES else self._replace(offloader="plain", card_gib=0)

    def is_peer_of(self, other):
        return self.is_peer and self._replace(offloader=other.offloader) == other
