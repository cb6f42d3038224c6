"""Device memory that grows in place, and is never evicted."""

import threading

from aimdo_core.base.errors import UsageError
from aimdo_core.base.sizes import MIB, round_up
from aimdo_core.device.device import Device

from .native_vbar import NativeVbar

# Growing is rare, and each step of it costs the same whatever its size.
PAGE_BYTES = 8 * MIB


class DeviceBuffer:
    def __init__(self, capacity: int, device: Device) -> None:
        self._page_bytes = round_up(min(PAGE_BYTES, max(capacity, 1)), device.granularity)
        # More than the device could never be backed, and HIP on Windows has few addresses.
        self._capacity = min(round_up(capacity, device.granularity), device.total_bytes)
        self._lock = threading.Lock()
        self.backed_bytes = 0
        size = round_up(max(self._capacity, 1), self._page_bytes)
        self._vbar = NativeVbar(device, size, self._page_bytes)
        self.address: int = self._vbar.describe().address

    def grow(self, size: int) -> None:
        """Evicts for it, as for an allocation."""
        if size > self._capacity:
            raise UsageError(f"a buffer of at most {self._capacity} bytes cannot hold {size}")
        with self._lock:
            start, end = self.backed_bytes, round_up(size, self._page_bytes)
            if end > start:
                self._vbar.hold(start, end - start)
                self.backed_bytes = end
