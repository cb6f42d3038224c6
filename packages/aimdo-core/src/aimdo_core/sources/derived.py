"""A weight that is a function of other bytes, such as a cast or a patch of those in a file."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from aimdo_core.base.errors import AimdoError
from aimdo_core.base.sizes import MIB
from aimdo_core.device.device import Device
from aimdo_core.device.registry import check_not_forked
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_mode import in_fixed_mode, in_plain_mode
from aimdo_core.torch_compat.plain_tensors import bytes_at

from .source import Location, Source, rows_of

# Given the stored bytes, which it must leave as they are, it fills the true ones. Both are flat
# uint8. It gives the same bits at any time and on any thread, and works on the current stream.
Derive = Callable[[torch.Tensor, torch.Tensor], object]

# Bounds the temporaries, and is still long enough on a GPU to hide the host's time.
PIECE_BYTES = 128 * MIB
PIECES_PER_DEVICE = 32
# On the host it is all that a reader needs beside the result.
HOST_PIECE_BYTES = 8 * MIB


class Block(NamedTuple):
    """The least that can be derived alone, as one element of a cast can."""

    stored_bytes: int
    size: int


class Kernel(ABC):
    """A `Derive` by blocks that is one launch on the device, and can also give other types."""

    @abstractmethod
    def __call__(self, stored: torch.Tensor, result: torch.Tensor) -> None: ...

    @abstractmethod
    def launch(self, stored: int, target: int, stream: int, size: int) -> None:
        """Decoding is as fast as the host, and making the two tensors takes longer than this."""

    @abstractmethod
    def cast_to(self, old: torch.dtype, new: torch.dtype) -> Kernel | None:
        """One whose results are casts of this one's."""


class Derived(Source):
    def __init__(
        self,
        stored: Source,
        size: int,
        derive: Derive,
        device: Device,
        *,
        block: Block | None = None,
        on_host: bool = False,
        can_be_captured: bool = False,
    ) -> None:
        """`stored` is in a file or in RAM. `on_host` says that the CPU gives the same bits."""
        self.stored, self.size, self.workspace_bytes = stored, size, size
        self.takes_ram, self.unpacks_into_home = stored.takes_ram, size <= stored.size
        self.derive, self.block = derive, block or Block(stored.size, size)
        self._device, self.on_host = device, on_host
        self.can_be_captured = can_be_captured or isinstance(derive, Kernel)
        self._launch = derive.launch if isinstance(derive, Kernel) else None
        self._run = never_compiled(in_fixed_mode(derive))

    @property
    def stored_bytes(self) -> int:
        return self.stored.size

    def splits_into(self, parts: int) -> bool:
        return not self.size % (parts * self.block.size)

    def locate(self) -> Location:
        location = self.stored.locate()
        return location._replace(page_locked=location.page_locked or self.in_driver_memory)

    def read_stored(self, begin: int, size: int, destination: int) -> None:
        self.stored.read_stored(begin, size, destination)

    def held_in(self, host: torch.Tensor) -> Source:
        moved = copy.copy(self)
        moved.stored, moved.in_driver_memory = self.stored.held_in(host), False
        return moved if self.takes_ram else self

    def of(self, stored: Source) -> Derived:
        """The same function of other blocks."""
        other = copy.copy(self)
        other.stored, other.takes_ram = stored, stored.takes_ram
        other.size = other.workspace_bytes = (
            stored.size // self.block.stored_bytes * self.block.size
        )
        return other

    def resident_as(self, *, result: bool) -> Derived:
        changed = copy.copy(self)
        changed.unpacks_into_home = result
        return changed

    def check_unchanged(self) -> None:
        self.stored.check_unchanged()

    def version(self) -> int:
        return self.stored.version()

    def failure(self, error: AimdoError) -> AimdoError:
        return self.stored.failure(error)

    # ---- Deriving ----

    def stored_bytes_for(self, size: int) -> int:
        """Of so many true bytes, which are whole blocks."""
        return size // self.block.size * self.block.stored_bytes

    def _pieces(self, target: torch.Tensor) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Each with the span of the stored bytes that it comes from."""
        most = min(PIECE_BYTES, self._device.total_bytes // PIECES_PER_DEVICE)
        most = min(most, HOST_PIECE_BYTES) if target.is_cpu else most
        step = max(most // self.block.size, 1) * self.block.size
        for begin in range(0, len(target), step):
            piece = target[begin : begin + step] if step < len(target) else target
            yield self.stored_bytes_for(begin), self.stored_bytes_for(begin + len(piece)), piece

    def derive_into(self, stored: torch.Tensor, target: torch.Tensor) -> None:
        """Any number of blocks."""
        for begin, end, piece in self._pieces(target):
            self._run(stored if piece is target else stored[begin:end], piece)

    def unpack(self, stored: int, target: int, stream: int, size: int | None = None) -> None:
        size, device = size or self.size, self._device.torch_device
        if self._launch:
            self._launch(stored, target, stream, size)
            return
        given = _bytes_at(stored, self.stored_bytes_for(size), device)
        self.derive_into(given, _bytes_at(target, size, device))

    def fill(self, device: Device, target: torch.Tensor, begin: int = 0) -> None:
        at = self.stored_bytes_for(begin)
        for first, last, piece in self._pieces(target):
            stored = _empty(last - first, device.torch_device)
            self.stored.fill(device, stored, at + first)
            self._run(stored, piece)

    def read(self) -> torch.Tensor:
        host = _empty(self.size, torch.device("cpu"))
        if not self.on_host:
            self.read_by_the_device(host)
            return host
        for begin, end, piece in self._pieces(host):
            self._run(self.stored.read_rows([begin], end - begin)[0], piece)
        return host

    def read_by_the_device(self, host: torch.Tensor) -> None:
        check_not_forked()
        for begin, _, piece in self._pieces(host):
            result = _empty(len(piece), self._device.torch_device)
            self.fill(self._device, result, begin // self.block.stored_bytes * self.block.size)
            piece.copy_(result)

    def read_rows(self, offsets: Sequence[int], row_bytes: int) -> torch.Tensor:
        if not self.on_host or any(each % self.block.size for each in (row_bytes, *offsets)):
            return super().read_rows(offsets, row_bytes)
        starts = list(map(self.stored_bytes_for, offsets))
        stored = self.stored.read_rows(starts, self.stored_bytes_for(row_bytes))
        rows = _empty(len(offsets) * row_bytes, stored.device)
        self.derive_into(stored.view(-1), rows)
        return rows.view(len(offsets), row_bytes)


class KeptResult(Source):
    """A derived weight's true bytes in RAM, for as long as that saves time and there is room."""

    def __init__(self, origin: Source, host: torch.Tensor) -> None:
        self.origin, self.size, self._host = origin, origin.size, host

    def locate(self) -> Location:
        return Location(self._host.data_ptr(), page_locked=self.in_driver_memory)

    def held_in(self, host: torch.Tensor) -> Source:
        assert self.origin
        return KeptResult(self.origin, host)

    def _readable(self) -> torch.Tensor:
        if self.in_driver_memory:
            check_not_forked()
        return self._host

    @in_plain_mode
    def read(self) -> torch.Tensor:
        """A copy, since a write would be lost when the weight went back to its origin."""
        return self._readable().clone()

    def read_rows(self, offsets: Sequence[int], row_bytes: int) -> torch.Tensor:
        return rows_of(self._readable(), offsets, row_bytes)


_bytes_at = in_plain_mode(bytes_at)


@in_plain_mode
def _empty(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)
