"""Weights that are casts of other bytes."""

import functools
from dataclasses import dataclass

import torch

from aimdo_core.device.device import Device
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .derived import Block, Derive, Derived, Kernel
from .source import Source

# Each is a pass over the weight at every use.
MOST_CASTS = 3
# Beside every pattern of a float32's upper half: those about which 16-bit types round.
_LOWER_HALVES = (0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def loses_nothing(narrow: torch.dtype, wide: torch.dtype) -> bool:
    floats = narrow.is_floating_point and wide.is_floating_point
    if not floats or narrow.itemsize >= wide.itemsize:
        return False
    old, new = torch.finfo(narrow), torch.finfo(wide)
    finer = new.eps <= old.eps and new.tiny * new.eps <= old.tiny * old.eps
    return finer and new.max >= old.max


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, but that any NaN will do for another: processors differ in which they make."""
    words, both_nan = _BITS[first.element_size()], first.float().isnan() & second.float().isnan()
    return bool((both_nan | (first.view(words) == second.view(words))).all())


@functools.cache
@in_plain_mode
def _is_the_same_on(device: torch.device, old: torch.dtype, new: torch.dtype) -> bool:
    """As on the host."""
    if not (old.is_floating_point and new.is_floating_point) or old.itemsize > 4:
        return False
    bits = torch.arange(1 << 16, device="cpu")
    if old.itemsize == 4:
        bits = (bits[:, None] << 16) + torch.tensor(_LOWER_HALVES, device="cpu")
    values = bits.to(_BITS[old.itemsize]).view(old)
    try:
        here, there = values.to(new), values.to(device).to(new).cpu()
        return same_values(here, there)
    except NotImplementedError:  # as for packed types
        return False


@dataclass(frozen=True)
class _Casts:
    """Through these types in turn. `first` makes values of the first, unless they are stored."""

    dtypes: tuple[torch.dtype, ...]
    first: Derive | None = None

    def __call__(self, stored: torch.Tensor, result: torch.Tensor) -> None:
        target = result.view(self.dtypes[-1])
        if self.first:
            values = stored.new_empty(len(target) * self.dtypes[0].itemsize)
            self.first(stored, values)
            stored = values
        values = stored.view(self.dtypes[0])
        for dtype in self.dtypes[1:-1]:
            values = values.to(dtype)
        target.copy_(values)


def cast_of(source: Source, old: torch.dtype, new: torch.dtype, device: Device) -> Source | None:
    """None if it has to be computed now, and kept."""
    source, count = source.original, source.size // old.itemsize
    if source.takes_ram or source.size % old.itemsize:
        return None
    casts, block, captured = _Casts((old,)), Block(old.itemsize, old.itemsize), True
    if isinstance(source, Derived):
        if not source.on_host or source.block.size % old.itemsize:
            return None
        captured = source.can_be_captured
        derive, block, source = source.derive, source.block, source.stored
        goes_on = isinstance(derive, _Casts) and derive.dtypes[-1] == old
        casts = derive if goes_on and isinstance(derive, _Casts) else _Casts((old,), derive)
    *earlier, last = casts.dtypes
    dtypes = earlier if earlier and loses_nothing(earlier[-1], last) else [*earlier, last]
    if dtypes[-1] != new:
        if len(dtypes) > MOST_CASTS or not _is_the_same_on(device.torch_device, dtypes[-1], new):
            return None
        dtypes = [*dtypes, new]
    if not (whole := _Casts(tuple(dtypes), casts.first) if dtypes[1:] else casts.first):
        return source
    if isinstance(casts.first, Kernel) and len(dtypes) == 2:
        whole = casts.first.cast_to(*dtypes) or whole
    block = block._replace(size=block.size // old.itemsize * new.itemsize)
    size = count * new.itemsize
    return Derived(source, size, whole, device, block=block, on_host=True, can_be_captured=captured)
