"""A model's range of device addresses, over the same residency as `aimdo.VBAR`."""

import ctypes
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

from aimdo_comfyui import _session
from aimdo_comfyui._session import Failure, LayerProxy, ManagedModel, failing_plainly
from aimdo_core.backend.native import MISUSE, Range
from aimdo_core.base import background
from aimdo_core.base.sizes import round_up
from aimdo_core.device.device import lock
from aimdo_core.memory.native_vbar import UsersVbar

PAGE_BITS = 25
PAGE_BYTES = 1 << PAGE_BITS  # 32 MiB
ALIGNMENT = 512
_NO_RANGE = (None, None)

# The core's number, and a length, by which those of unlike ranges are refused.
Signature = tuple[int, int]
Allocation = tuple["ModelVBAR | LayerProxy", int, int]
PageoutCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint64, ctypes.c_uint64)

__getattr__ = _session.module_attribute


def _saturated(size: float) -> int:
    return math.ceil(max(0, min(size, 1 << 60)))


class ModelVBAR:
    # Its model, while that is on the engine. ComfyUI still counts and frees its memory here.
    _managed: ManagedModel | None = None

    def __init__(
        self, size: int, device: int, pageout_callback: Callable[[int, int], object] | None = None
    ) -> None:
        context = _session.device(device)
        self.device, self.max_size, self.offset = device, size, 0
        self._page_count = (
            min(round_up(_saturated(size), PAGE_BYTES), context.total_bytes) // PAGE_BYTES
        )
        self._native = UsersVbar(context, max(self._page_count, 1) * PAGE_BYTES, PAGE_BYTES)
        self.base_addr = int(self._native.describe().address)
        self._ptr, self._devctx = self._native.handle, context.handle
        self._library, self._pageouts = context.library, context.pageouts
        self._fault = context.library.aimdo_vbar_fault
        self._unpin = context.library.aimdo_vbar_unpin_if_pinned
        self._pin_range, self._unpin_range = self._library.pin_range, self._library.unpin_range
        # By address: the size of each allocation, and the argument for those two.
        self._ranges: dict[int, tuple[int, object]] = {}
        self._allocating = threading.Lock()
        self._writable = pageout_callback is not None
        if pageout_callback is not None:
            end = _saturated(size)
            self._native.make_writable(lambda at: pageout_callback(at, min(PAGE_BYTES, end - at)))
        with lock:
            _session.vbars.add(self)
        self._torch_device = context.torch_device
        _session.add_memory(self)

    def _contains(self, address: int) -> bool:
        return 0 <= address - self.base_addr < self._native.size and not self._native.closed

    def _export(self, storage: Any) -> None:
        if self._native.closed:
            raise Failure("the VBAR is closed; create a new one")
        self._native.views.add(storage)

    def alloc(self, num_bytes: int) -> Allocation:
        num_bytes = operator.index(num_bytes)  # ctypes takes no numpy integer
        with self._allocating:
            start = round_up(self.offset, ALIGNMENT)
            if not 0 <= num_bytes <= self.max_size - start:
                raise MemoryError(f"a VBAR of {self.max_size} has no {num_bytes} bytes at {start}")
            self.offset = start + num_bytes
            argument = ctypes.byref(Range(self._ptr, start, num_bytes))
            self._ranges[self.base_addr + start] = (num_bytes, argument)
        return self, self.base_addr + start, num_bytes

    def fault(self, alloc: int, size: int) -> Signature | None:
        return vbar_fault((self, operator.index(alloc), operator.index(size)))

    def unpin(self, alloc: int, size: int) -> None:
        vbar_unpin((self, operator.index(alloc), operator.index(size)))

    @failing_plainly
    def _after_refusal(self, number: int, offset: int, size: int) -> Signature | None:
        if number == MISUSE and offset >= 0 and size >= 0:  # beyond the last page, or empty
            return None if size else (0, 0)
        # What is in the way may be due for a pageout. So may this range, whose saved copy the
        # caller will read next.
        if number == 0 and self._pageouts.possible:
            with self._pageouts.lock:  # or another thread might save them, and hear of a failure
                while not (number := self._fault(self._ptr, offset, size)) and self._pageouts.run():
                    pass
        self._library.check(number)
        return (number, size >> PAGE_BITS) if number else None

    @failing_plainly
    def prioritize(self, malloc_async_clamp: int | None = None) -> None:
        """Allocations are charged only for their pool's growth, so there is nothing to clamp."""
        background.catch_up()  # or its faults might meet a dead model's pinned pages
        self._native.prioritize()
        self._native.device.report_fallbacks()

    @failing_plainly
    def deprioritize(self) -> None:
        self._native.deprioritize()

    @failing_plainly
    def _lower(self, change: Callable[[int], None], size: float, *, upwards: bool) -> int:
        """Returns the bytes evicted."""
        with self._pageouts.lock:
            before = self._native.describe().evicted_bytes
            change(_saturated(size))
            if self._writable:
                self._pageouts.run(upwards=upwards)
            return int(self._native.describe().evicted_bytes - before)

    def set_watermark(self, size_bytes: float) -> None:
        self._lower(self._native.set_watermark, size_bytes, upwards=True)

    def free_memory(self, size_bytes: float) -> int:
        if self._native.closed:
            return 0
        freed = self._managed.free(_saturated(size_bytes)) if self._managed else 0
        return freed + self._lower(self._native.shed, size_bytes - freed, upwards=False)

    @failing_plainly
    def set_watermark_limit(self, size_bytes: float) -> None:
        self._native.set_floor(_saturated(size_bytes))

    def get_nr_pages(self) -> int:
        return self._page_count

    def loaded_size(self) -> int:
        on_engine = self._managed.held_bytes() if self._managed else 0
        return self._native.held_bytes() + on_engine

    def get_watermark(self) -> int:
        return min(self._native.watermark() // PAGE_BYTES, self._page_count)

    def get_residency(self) -> list[int]:
        return self._native.list_pages()[: self._page_count]

    @failing_plainly
    def close(self) -> None:
        self._native.close()

    def __reduce__(self) -> str:
        raise Failure("a ModelVBAR cannot be copied or pickled: create another")


# These three run for every layer of every step, so a hit takes no call that it can do without.


def vbar_fault(alloc: Allocation) -> Signature | None:
    vbar, address, size = alloc
    if not isinstance(vbar, ModelVBAR):
        return vbar.fault()
    known_size, argument = vbar._ranges.get(address, _NO_RANGE)
    number = (size == known_size and vbar._pin_range(argument)) or vbar._fault(
        vbar._ptr, address - vbar.base_addr, size
    )
    if number > 0:
        return number, size >> PAGE_BITS
    return vbar._after_refusal(number, address - vbar.base_addr, size)


def vbar_unpin(alloc: Allocation | None) -> None:
    if alloc is None:
        return
    vbar, address, size = alloc
    if not isinstance(vbar, ModelVBAR):
        vbar.unpin()
        return
    if not vbar._writable:
        known_size, argument = vbar._ranges.get(address, _NO_RANGE)
        if size != known_size or not vbar._unpin_range(argument):
            vbar._unpin(vbar._ptr, address - vbar.base_addr, size)  # fails only outside its pages
        return
    with vbar._pageouts.lock:
        vbar._unpin(vbar._ptr, address - vbar.base_addr, size)
        vbar._pageouts.run(upwards=True)


def vbar_signature_compare(a: Signature | None, b: Signature | None) -> bool:
    if a is None or b is None:
        return False
    if a == b:
        return True
    if a[1] != b[1]:
        raise ValueError("these signatures are of ranges of different lengths")
    return False


def vbars_reset_watermark_limits() -> None:
    """ComfyUI calls it after every node."""
    for managed in list(_session.managed_models):
        managed.rest()
    for vbar in _session.open_vbars():
        vbar.set_watermark_limit(0)
    for device in _session.devices():
        device.poll()
        device.report_fallbacks()


def vbars_analyze(device: int | None = None) -> int:
    if not _session.attached or device in _session.waiting:
        return 0
    opened = _session.device(device)
    vbars = (vbar._native for vbar in _session.open_vbars() if vbar._devctx == opened.handle)
    on_engine = sum(
        each.held_bytes() for each in list(_session.managed_models) if each.device is opened
    )
    return on_engine + sum(vbar.held_bytes() for vbar in vbars)
