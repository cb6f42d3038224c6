"""What a device asks of those that use it: models, users' VBARs, and copies from files."""

from collections import Counter
from typing import Protocol

from .sizing import Demand
from .spill import Pass


class Client(Protocol):
    """A device holds its clients weakly. A client that inherits from this needs nothing."""

    def demand(self) -> Demand:
        return Demand()

    def figures(self) -> Counter[str]:
        """By the names of the fields of `Stats`."""
        return Counter()

    def pass_within(self, module: object) -> Pass | None:
        """Its own, if that is its module."""
        return None

    def adapt_to_limits(self) -> None:
        """They have changed, and the device is about to evict down to them."""
        return

    def give_back_ram(self, wanted_bytes: int) -> int:
        """Of what is only a copy. Returns how much. It is on the background thread."""
        return 0

    def last_active_at(self) -> float:
        """Those that have rested longest give back first."""
        return 0.0

    def let_go_after_fork(self) -> None:
        """In the child, which may not touch the device."""
        return
