"""Weights that are too large for the room that there is. Kernels read them where they are, in
page-locked RAM, so that they displace nothing."""

from collections.abc import Iterable
from itertools import takewhile

from aimdo_core.backend.native import Access
from aimdo_core.base.errors import warn_once
from aimdo_core.base.sizes import round_up
from aimdo_core.device.device import Device
from aimdo_core.device.sizing import MAX_OUTSIZE_WEIGHTS

from .lease import Lease, Slot
from .placement import home_bytes
from .segment import Segment

_READ_IN_RAM = (
    "some weights are larger than the VRAM that aimdo may use, so the GPU reads them in RAM, which "
    "is slow for large batches: raise vram_limit, or free some VRAM"
)
_COPIED = (
    "some weights are larger than the VRAM that aimdo may use, and cannot be page-locked, so each "
    "use copies them to an ordinary tensor"
)


def _mapped_bytes(segment: Segment, device: Device) -> int:
    return round_up(home_bytes(segment.source, device), device.page_bytes(device.limits.capacity))


def exceeds_limit(segment: Segment, device: Device) -> bool:
    return _mapped_bytes(segment, device) > device.limits.capacity


def candidates(segments: Iterable[Segment], device: Device) -> list[Segment]:
    """The largest first. The ring holds all others."""
    whole = (each for each in segments if not each.is_embedding)
    ranked = sorted(whole, key=lambda each: -each.resident_bytes)
    count = sum(1 for _ in takewhile(lambda each: exceeds_limit(each, device), ranked))
    count += MAX_OUTSIZE_WEIGHTS
    return ranked[:count] + [each for each in ranked[count:] if each.is_oversize]


def _is_read_once(segment: Segment) -> bool:
    """In a pass, as when a token is decoded. A product of many rows reads it many times."""
    return segment.work <= segment.work_for(1)


def _reachable_bytes(device: Device) -> int:
    """What other programs leave to this one."""
    own_bytes = device.info().held_bytes + (device.torch_bytes() or 0)
    return int(own_bytes + device.spare_bytes() + device.limits.headroom)


def oversize_among(segments: Iterable[Segment], device: Device, room: int | None) -> set[Segment]:
    """Those that could not be on the device at all. With the `room` that the model has, also those
    that would leave the ring none, if a pass reads them once: that costs one upload either way."""
    chosen, ring_bytes = set(), device.plan.ring_bytes
    for segment in segments:
        size, was_chosen = _mapped_bytes(segment, device), segment.is_oversize
        if size > device.limits.capacity:
            chosen.add(segment)
        elif segment.resident_bytes <= ring_bytes:
            continue
        elif room is None:
            if was_chosen or size > _reachable_bytes(device):
                chosen.add(segment)
        elif size + ring_bytes * (1 + was_chosen) <= room:  # more to return, so as not to waver
            room -= size
        elif was_chosen or (segment.work and _is_read_once(segment)):
            chosen.add(segment)
    return chosen


def lease(segment: Segment, slot: Slot, device: Device) -> Lease | None:
    """For reading. None only in a capture."""
    found = slot.lease(Access.ROWS, device.current_stream())
    if found and (segment.source.unpacks_into_home or slot.is_resident()):
        return found
    if not found and device.captures_this_stream():
        return None
    if not found:
        warn_once(f"{_COPIED}: {device.locking_advice()}")
    elif exceeds_limit(segment, device) or not _is_read_once(segment):
        warn_once(_READ_IN_RAM)
    slot.placement.count_bypass(segment.stored_bytes)
    return found or _Copy(segment, device)


class _Copy:
    def __init__(self, segment: Segment, device: Device) -> None:
        import torch

        source = segment.source
        skew = device.runtime.skew_for(source.misalignment)
        memory = torch.empty(skew + source.size, dtype=torch.uint8, device=device.torch_device)
        self._memory: torch.Tensor | None = memory
        self.address = memory.data_ptr() + skew
        if source.unpack:
            memory[skew:].copy_(source.read())
        else:
            source.fill(device, memory[skew:])

    def release(self) -> None:
        self._memory = None
