"""A weight's bytes on the host, in whatever form they are kept."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from aimdo_core.base.errors import AimdoError
from aimdo_core.device.device import Device

if TYPE_CHECKING:
    import torch

# Turns stored bytes at one device address into the true ones at another, on a stream.
Unpack = Callable[[int, int, int], object]


class Location(NamedTuple):
    """Where the native core reads the stored bytes."""

    start: int  # an address, or an offset in the file
    file: int | None = None
    page_locked: bool = False  # by their owner
    writable: bool = False  # whole pages, to which the core writes back


def rows_of(values: torch.Tensor, offsets: Sequence[int], row_bytes: int) -> torch.Tensor:
    import torch

    return values.unfold(0, row_bytes, 1).index_select(0, torch.as_tensor(offsets, device="cpu"))


class Source(ABC):
    """It never changes form: a weight takes another source instead."""

    size: int
    # How far past an aligned address the user's tensor lay.
    misalignment = 0
    # If the stored bytes are not the true ones: how they become those, and the room that needs.
    unpack: Unpack | None = None
    workspace_bytes = 0
    rows: int | None = None  # the parts that can be unpacked alone
    unpacks_into_home = False  # once, and not into a workspace at each use
    # If it is only a copy that saves time: the source to go back to, when RAM is short.
    origin: Source | None = None
    # Whether it takes RAM that the system cannot reclaim.
    takes_ram = True
    # Whether that RAM is the driver's own, which stays page-locked until it is freed, and which a
    # forked child lacks.
    in_driver_memory = False

    @property
    def original(self) -> Source:
        """Its origin, or itself if it is no copy."""
        return self.origin or self

    @property
    def stored_bytes(self) -> int:
        """What crosses the bus."""
        return self.size

    @property
    def resident_bytes(self) -> int:
        """What stays on the device."""
        return self.size if self.unpacks_into_home else self.stored_bytes

    def splits_into(self, parts: int) -> bool:
        """Whether so many equal parts of the stored bytes each give a part of the true ones."""
        return self.rows in (None, parts)

    @abstractmethod
    def locate(self) -> Location: ...

    @abstractmethod
    def read(self) -> torch.Tensor:
        """The true bytes, flat: those in RAM themselves, or else a passing copy."""

    def read_rows(self, offsets: Sequence[int], row_bytes: int) -> torch.Tensor:
        """A copy of that many true bytes at each offset."""
        return rows_of(self.read(), offsets, row_bytes)

    def read_stored(self, begin: int, size: int, destination: int) -> None:
        self.bring_up_to_date()
        ctypes.memmove(destination, self.locate().start + begin, size)

    def held_in(self, host: torch.Tensor) -> Source:
        """The source to use once `host` has the stored bytes, so that RAM holds them once."""
        return self

    def in_ordinary_ram(self) -> Source:
        import torch

        from aimdo_core.torch_compat.plain_mode import in_plain_mode

        host = in_plain_mode(torch.empty)(self.stored_bytes, dtype=torch.uint8, device="cpu")
        self.read_stored(0, len(host), host.data_ptr())
        return self.held_in(host)

    def upload(self, device: Device, address: int, begin: int = 0, size: int | None = None) -> None:
        """Queues a copy of the stored bytes on the current stream, past the ring."""
        self.bring_up_to_date()
        library, (start, file, *_) = device.library, self.locate()
        size = self.stored_bytes if size is None else size
        rest = (start + begin, size, address, device.current_stream())
        if file:
            status = library.aimdo_copy_extent_to_device(device.handle, file, *rest)
        else:
            status = library.aimdo_copy_pageable_to_device(device.handle, *rest)
        if status:
            raise self.failure(library.error(status))

    def fill(self, device: Device, target: torch.Tensor, begin: int = 0) -> None:
        """Queues the writing of the true bytes from `begin` on to a flat tensor, past the ring."""
        size = len(target)
        upload = partial(self.upload, device, begin=begin, size=size)
        device.runtime.fill(target, upload, lambda: self.read_rows([begin], size)[0])

    def bring_up_to_date(self) -> None:
        """With what has been written on the device."""
        return

    def check_unchanged(self) -> None:
        """Raises if what was read earlier may have been wrong."""
        return

    def version(self) -> int:
        """Changes when a tensor that shares it is written to."""
        return 0

    def failure(self, error: AimdoError) -> AimdoError:
        """Words the native core's failure to read it."""
        return error
