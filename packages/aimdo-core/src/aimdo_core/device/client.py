"""What a device asks of those that use it: models, users' VBARs, and copies from files."""

from typing import NamedTuple, Protocol

from .sizing import Demand


class Holdings(NamedTuple):
    """Sizes before packing, so that they compare with the plain model's."""

    weight_bytes: int = 0
    resident_bytes: int = 0
    saved_bytes: int = 0


class Client(Protocol):
    """A device holds its clients weakly. A client that inherits from this needs nothing."""

    def demand(self) -> Demand:
        return Demand()

    def sizes_to_hold(self) -> dict[str, int]:
        """By name, what must be able to be on the device whole."""
        return {}

    def holdings(self) -> Holdings:
        return Holdings()

    def adapt_to_limits(self) -> None:
        """They have changed, and the device is about to evict down to them."""
        return

    def let_go_after_fork(self) -> None:
        """In the child, which may not touch the device."""
        return
