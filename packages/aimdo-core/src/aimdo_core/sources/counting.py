"""Which sources count against `ram_limit`."""

from aimdo_core.device.device import Device
from aimdo_core.device.ram_budget import count_copy

from .source import Source


def count_if_a_copy(device: Device, source: Source) -> None:
    """One with no origin holds the program's own bytes, which took RAM before we had them."""
    if source.origin:
        count_copy(device.library, source, source.stored_bytes)
