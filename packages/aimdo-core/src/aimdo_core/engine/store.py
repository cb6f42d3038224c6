"""What a model asks of each way to hold its segments on the device."""

from collections import Counter
from typing import Protocol

from aimdo_core.backend.native import Access
from aimdo_core.device.sizing import Demand
from aimdo_core.memory.native_vbar import NativeVbar
from aimdo_core.sources.source import Source

from .lease import Lease
from .segment import Segment


class Pool(Protocol):
    """A store's device memory."""

    vbar: NativeVbar
    stored_bytes: int  # of all its segments, in the form that they are resident in
    saved_bytes: int  # by packing

    def is_short(self) -> bool: ...


class Store(Protocol):
    """A segment is in exactly one. All but `lease` and `pool` need the devices' lock."""

    @property
    def pool(self) -> Pool | None: ...

    def lease(self, segment: Segment, access: Access) -> Lease | None:
        """None if there is no room just now. May raise UnplacedError."""

    def remove(self, segment: Segment) -> None:
        """Frees its memory. It is left unplaced, in the dense store."""

    def invalidate(self, segment: Segment, begin: int, end: int) -> None:
        """On return no upload reads those host bytes, and the next lease brings them anew."""

    def change_source(self, segment: Segment, source: Source) -> bool:
        """To one with the same true bytes. False if the segment must first be removed."""

    def begin_pass(self, input_size: int | None) -> None:
        """Takes memory back, if it is short."""

    def figures(self) -> Counter[str]:
        """By the names of the fields of `Stats`."""

    def end_pass(self) -> None: ...
    def demand(self) -> Demand: ...
    def adapt_to_limits(self) -> None: ...
