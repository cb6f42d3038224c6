"""A packed host copy, and the ways to get its bytes back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..device import check_not_forked
from ..errors import UsageError, warn_once
from ..files import Extent
from ..raw import bytes_of, storage_at
from . import format as layout

# From a device address, into a tensor of whole blocks.
Widener = Callable[[int, "Packed", torch.Tensor], None]


@dataclass(frozen=True)
class Packed:
    data: torch.Tensor
    shape: layout.Shape
    widen: Widener
    origin: Extent | None = None

    def room_on(self, device: torch.device, skew: int = 0) -> torch.Tensor:
        """For the widened bytes, that far past an aligned address."""
        size = self.shape.blocks * layout.BLOCK_BYTES
        room = torch.empty(skew + size, dtype=torch.uint8, device=device)
        return room[skew:] if skew else room

    def stand_in(self, size: int) -> torch.UntypedStorage:
        """For the compiler, which wants only a storage's size and identity."""
        storage = torch.UntypedStorage(size, device="meta")  # type: ignore[no-untyped-call]
        kept: torch.UntypedStorage = vars(self).setdefault("_stand_in", storage)
        return kept

    def unpack(self, size: int, device: torch.device, skew: int) -> torch.Tensor:
        """Into host memory: by way of the device, which is many times faster, if it will serve."""
        with torch.inference_mode(False):
            storage = torch.UntypedStorage(skew + size, device="cpu")  # type: ignore[no-untyped-call]
            host = bytes_of(storage[skew:] if skew else storage)
            with contextlib.suppress(RuntimeError, UsageError):
                check_not_forked()
                source, room = self.data.to(device), self.room_on(device)
                self.widen(source.data_ptr(), self, room)
                return host.copy_(room[:size])
            room = self.room_on(host.device)
            layout.widen(self.data, self.shape, room)
            return host.copy_(room[:size])


def _widen_in_torch(address: int, packed: Packed, room: torch.Tensor) -> None:
    source = bytes_of(storage_at(address, len(packed.data), room.device))
    if room.storage_offset() % 4:  # words need aligning
        aligned = torch.empty_like(room)
        layout.widen(source, packed.shape, aligned)
        room.copy_(aligned)
    else:
        layout.widen(source, packed.shape, room)


def _load_kernel(device: torch.device) -> Widener:
    from .kernel import launch

    index, current = device.index, torch.cuda.current_device

    def widen(address: int, packed: Packed, room: torch.Tensor) -> None:
        if current() == index:
            launch(address, room.data_ptr(), packed.shape)
            return
        with torch.cuda.device(index):
            launch(address, room.data_ptr(), packed.shape)

    return widen


def _check(widen: Widener, device: torch.device) -> None:
    """A compiler that is wrong for this GPU must not change a result."""
    every = torch.arange(1 << 16, dtype=torch.int32, device="cpu")
    mixed = (every * 25033) & 0xFFFF
    # Every bit pattern, as escapes that are dense and that are sparse; and a short last program.
    values = torch.cat([every, mixed & 0xBBFF | 0x3800, mixed, every[:512]]).to(torch.int16)
    raw = values.view(torch.uint8)
    result = layout.pack(raw, 2 * len(raw), 1024)
    assert result
    packed = Packed(*result, widen)
    source, room = packed.data.to(device), packed.room_on(device)
    widen(source.data_ptr(), packed, room)
    if not torch.equal(room.cpu(), raw):
        raise RuntimeError("it gave wrong bytes in a test")


@functools.cache
def widener_for(device: torch.device) -> Widener | None:
    try:
        widen = _widen_in_torch if device.type == "cpu" else _load_kernel(device)
        _check(widen, device)
    except Exception as error:  # Triton's compilers fail in many ways
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warn_once(
            f"compress=True needs a Triton kernel, which cannot run here ({reason}), so weights "
            "stream unpacked. Install Triton and a C compiler; on Windows, triton-windows."
        )
        return None
    return widen
