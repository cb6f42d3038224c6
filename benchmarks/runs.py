"""What one worker measures, and its name."""

import re
from pathlib import Path
from typing import NamedTuple

ALLOCATORS = {
    "native": "backend:native",
    "async": "backend:cudaMallocAsync",
    "expandable": "expandable_segments:True",
}
THIRD = "third"  # a card that leaves a third of what the plain run's activations took
NAMED_CARDS = {"whole": 0, THIRD: THIRD}
RAM_FIELDS = {"ram": "ram_gib", "ram-limit": "ram_limit_gib"}
PROBES = {path.stem for path in Path(__file__).with_name("probes").glob("*.py")}


class Run(NamedTuple):
    workload: str  # "module.function", in workloads/ or probes/
    offloader: str
    card_gib: int | str  # 0 for the whole card, or THIRD
    allocator: str = ""  # torch's or ComfyUI's default, unless one is named
    ram_gib: float = 0  # "ram=8": all that its process may use, in a control group
    ram_limit_gib: float = 0  # "ram-limit=4": aimdo's setting

    @classmethod
    def parse(cls, name):
        workload, offloader, card, *options = name.split("/")
        run = cls(workload, offloader, NAMED_CARDS[card] if card in NAMED_CARDS else int(card))
        for option in options:
            if ram := re.fullmatch(r"(ram|ram-limit)=([\d.]+)", option):
                run = run._replace(**{RAM_FIELDS[ram[1]]: float(ram[2])})
            elif option in ALLOCATORS:
                run = run._replace(allocator=option)
            else:
                raise ValueError(f"the options are {', '.join(ALLOCATORS)}, ram= and ram-limit=")
        return run

    def __str__(self):
        parts = [self.workload, self.offloader, str(self.card_gib or "whole"), self.allocator]
        sizes = {option: getattr(self, field) for option, field in RAM_FIELDS.items()}
        parts += [f"{option}={gib:g}" for option, gib in sizes.items() if gib]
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
        """The same workload with the whole machine and no offloader. A probe has none."""
        return None if self.family in PROBES else Run(self.workload, "plain", 0, self.allocator)

    def is_peer_of(self, other):
        return self.is_peer and self._replace(offloader=other.offloader) == other._replace(
            ram_limit_gib=0
        )
