"""The residency primitive."""

from __future__ import annotations

import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aimdo_core.base.errors import ArgumentTypeError, BackendError, UsageError
from aimdo_core.base.sizes import parse_size
from aimdo_core.device.device import Device
from aimdo_core.device.torch_cache import CacheTrimmer

from .native_vbar import UsersVbar

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

# Ends a pass whose first refused range is not asked for again.
LONGEST_PASS_SECONDS = 5.0


class VBAR:
    """A range of device addresses that costs no VRAM until parts of it are faulted in.

    Low offsets matter most: under pressure a watermark falls from the top, and it rises again
    once memory has stayed free. Every method is thread-safe.
    """

    def __init__(self, size: int | str, device: Device, page_size: int | None = None) -> None:
        self._size = parse_size(size, "size")
        self._device = device
        self._native = UsersVbar(device, self._size, page_size or device.page_bytes(self._size))
        # Faults and unpins are hot, so they go straight to the library.
        self._library, self._handle = device.library, self._native.handle
        self._fault, self._unpin = self._library.aimdo_vbar_fault, self._library.aimdo_vbar_unpin
        self._trimmer = CacheTrimmer(device)
        self._first_refusal: tuple[int, float] | None = None

    def fault(self, offset: int, size: int) -> int | None:
        """Backs and pins a range, and returns its signature; or None, with no pin, for no room.

        If the signature equals the one from the range's last fault, its contents are intact.
        """
        if not (type(offset) is type(size) is int and 0 <= offset < offset + size <= self._size):
            offset, size = self._check_range(offset, size)
        signature: int = self._fault(self._handle, offset, size)
        if signature > 0:
            return signature
        self._library.check(signature)
        if not self._recover_after_pass(offset):
            return None
        signature = self._fault(self._handle, offset, size)
        self._library.check(signature)
        return signature or None

    def unpin(self, offset: int, size: int) -> None:
        """Undoes one successful fault. Work that reads the range may still be queued."""
        if not (type(offset) is type(size) is int and 0 <= offset < offset + size <= self._size):
            offset, size = self._check_range(offset, size)
        status = self._unpin(self._handle, offset, size)
        if status:
            raise self._library.error(status)

    @contextmanager
    def pinned(self, offset: int, size: int) -> Iterator[int | None]:
        """`fault` on entry, and `unpin` on exit if there was room."""
        signature = self.fault(offset, size)
        try:
            yield signature
        finally:
            if signature is not None and not self._native.closed:
                self.unpin(offset, size)

    def tensor(self, offset: int, size: int) -> torch.Tensor:
        """A uint8 tensor over a pinned range. Use it only while that range is pinned."""
        from aimdo_core.torch_compat.plain_tensors import bytes_of, storage_at

        offset, size = self._check_range(offset, size)
        self._native.check_pinned(offset, size)
        storage = storage_at(self.address + offset, size, self.device)
        storage._aimdo_owner = self  # type: ignore[attr-defined]  # or collection would unmap it
        self._native.views.add(storage)
        return bytes_of(storage)

    def prioritize(self) -> None:
        """Ranks this VBAR first on its device, and lifts its watermark to the top."""
        self._native.prioritize()

    def deprioritize(self) -> None:
        """Ranks this VBAR last on its device, so that it is the first to be evicted."""
        self._native.deprioritize()

    def close(self) -> None:
        """Waits for the device, then frees the memory, pinned or not. May be repeated."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise ArgumentTypeError("a VBAR cannot be copied or pickled: create another")

    @property
    def size(self) -> int:
        return self._size

    @property
    def page_size(self) -> int:
        """The unit of residency and pinning, in bytes."""
        return self._native.page_bytes

    @property
    def device(self) -> torch.device:
        return self._device.torch_device

    @property
    def address(self) -> int:
        """The device address of offset 0. It never moves."""
        if self._native.closed:
            raise UsageError("the VBAR is closed; create a new one")
        if not self._device.virtual_memory:
            raise BackendError("without virtual memory a VBAR has no address: use temporary copies")
        return int(self._native.describe().address)

    @property
    def watermark(self) -> int:
        """Faults that reach beyond this offset are refused at once."""
        return self._native.watermark()

    @property
    def resident_bytes(self) -> int:
        return self._native.held_bytes()

    def _check_range(self, offset: int, size: int) -> tuple[int, int]:
        try:
            offset, size = operator.index(offset), operator.index(size)
        except TypeError:
            raise ArgumentTypeError(
                f"offset={offset!r} and size={size!r} must be whole numbers of bytes"
            ) from None
        if not 0 <= offset < offset + size <= self._size:
            raise UsageError(
                f"offset={offset}, size={size} is outside the VBAR: give a size of at least 1, "
                f"and a range within 0 to {self._size}"
            )
        return offset, size

    def _recover_after_pass(self, refused_offset: int) -> bool:
        """Callers mark no passes, but one has gone by when the same range is refused again."""
        now, first = time.monotonic(), self._first_refusal
        if first and first[0] != refused_offset and now - first[1] < LONGEST_PASS_SECONDS:
            return False
        self._first_refusal = (refused_offset, now)
        watermark = self.watermark
        self._device.report_fallbacks()
        if not self._device.is_capturing():
            self._device.history.note()
            self._trimmer.after_pass()
            self._trimmer.before_short_pass(self._native.page_bytes)
        self._native.recover()
        if self.watermark <= watermark:
            return False
        self._first_refusal = None
        return True
