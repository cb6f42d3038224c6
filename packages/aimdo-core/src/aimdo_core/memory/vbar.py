"""The residency primitive."""

from __future__ import annotations

import ctypes
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aimdo_core.backend.native import Library, VbarInfo
from aimdo_core.base import background
from aimdo_core.base.errors import ArgumentTypeError, BackendError, UsageError
from aimdo_core.base.sizes import parse_size
from aimdo_core.device.device import Device, lock
from aimdo_core.device.torch_cache import CacheTrimmer

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

# Ends a pass whose first refused range is not asked for again.
LONGEST_PASS_SECONDS = 5.0


def create_vbar(owner: object, device: Device, size: int, page_bytes: int) -> int:
    """The handle of a native VBAR that lasts as long as `owner`."""
    library = device.library
    handle = library.create(library.aimdo_vbar_create, device.handle, size, page_bytes)
    background.after_collection(owner, lambda: library.check(library.aimdo_vbar_destroy(handle)))
    return handle


def describe_vbar(library: Library, handle: int) -> VbarInfo:
    info = VbarInfo()
    library.aimdo_vbar_describe(handle, ctypes.byref(info))
    return info


class VBAR:
    """A range of device addresses that costs no VRAM until parts of it are faulted in.

    Low offsets matter most: under pressure a watermark falls from the top, and it rises again
    once memory has stayed free. Every method is thread-safe.
    """

    def __init__(self, size: int | str, device: Device, page_size: int | None = None) -> None:
        self._size = parse_size(size, "size")
        self._device = device
        self._page_size = page_size or device.page_bytes(self._size)
        self._library = library = device.library
        self._handle = create_vbar(self, device, self._size, self._page_size)
        self._fault, self._unpin = library.aimdo_vbar_fault, library.aimdo_vbar_unpin
        self._closed = False
        self._save_page: Callable[[int], object] | None = None  # see pageouts.py
        self._trimmer = CacheTrimmer(device)
        self._first_refusal: tuple[int, float] | None = None
        with lock:
            device.vbars.add(self)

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
            if signature is not None and not self._closed:
                self.unpin(offset, size)

    def tensor(self, offset: int, size: int) -> torch.Tensor:
        """A uint8 tensor over a pinned range. Use it only while that range is pinned."""
        from aimdo_core.torch_compat.plain_tensors import bytes_of, storage_at

        offset, size = self._check_range(offset, size)
        self._library.check(self._library.aimdo_vbar_check_pinned(self._handle, offset, size))
        storage = storage_at(self.address + offset, size, self.device)
        storage._aimdo_owner = self  # type: ignore[attr-defined]  # or collection would unmap it
        return bytes_of(storage)

    def prioritize(self) -> None:
        """Ranks this VBAR first on its device, and lifts its watermark to the top."""
        self._library.check(self._library.aimdo_vbar_prioritize(self._handle))

    def deprioritize(self) -> None:
        """Ranks this VBAR last on its device, so that it is the first to be evicted."""
        self._library.check(self._library.aimdo_vbar_deprioritize(self._handle))

    def close(self) -> None:
        """Waits for the device, then frees the memory, pinned or not. May be repeated."""
        with self._device.pageouts.lock:
            self._library.check(self._library.aimdo_vbar_close(self._handle))
        self._closed = True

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
        return self._page_size

    @property
    def device(self) -> torch.device:
        return self._device.torch_device

    @property
    def address(self) -> int:
        """The device address of offset 0. It never moves."""
        if self._closed:
            raise UsageError("the VBAR is closed; create a new one")
        if not self._device.virtual_memory:
            raise BackendError("without virtual memory a VBAR has no address: use temporary copies")
        return int(describe_vbar(self._library, self._handle).address)

    @property
    def watermark(self) -> int:
        """Faults that reach beyond this offset are refused at once."""
        return int(describe_vbar(self._library, self._handle).watermark_bytes)

    @property
    def resident_bytes(self) -> int:
        return int(describe_vbar(self._library, self._handle).resident_bytes)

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
        if not self._library.aimdo_capture_active():
            self._device.history.note()
            self._trimmer.after_pass()
            self._trimmer.before_short_pass(self._page_size)
        self._library.check(self._library.aimdo_vbar_recover(self._handle, 0))
        if self.watermark <= watermark:
            return False
        self._first_refusal = None
        return True
