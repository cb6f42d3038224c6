"""What the rest of aimdo asks of the part that spills tensors, which needs torch."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(eq=False)
class Pass:
    """A model's latest."""

    peak_bytes: int = 0  # in RAM
    was_short: bool = False  # so its next call is watched from the start


class Figures(NamedTuple):
    spilled_bytes: int = 0
    locked_bytes: int = 0
    moved_bytes: int = 0
    waited_seconds: float = 0.0


class Spilling(Protocol):
    def begin_pass(self, record: Pass) -> None: ...
    def enter_call(self, record: Pass) -> None: ...
    def leave_call(self, record: Pass) -> None: ...
    def make_room(self, size: int) -> None: ...
    def rest(self) -> None: ...
    def figures(self) -> Figures: ...
    def why_nothing_spilled(self) -> str | None: ...
    def explain(self, error: RuntimeError) -> None: ...
