"""CPU torch as the simulated device's compute, and the controls that tests use (native/sim.h)."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_uint64, c_void_p

import torch

from aimdo_core.errors import UsageError
from aimdo_core.native import Library, Signatures, counters
from aimdo_core.plugin import parse_device
from aimdo_core.sizes import parse_size

DEFAULT_CAPACITY = "1GiB"

_CONTROLS: Signatures = {
    "sim_set_capacity": (None, c_uint64),
    "sim_describe": (None, c_void_p),
    "sim_allocate": (c_int, c_uint64),
    "sim_allocate_unseen": (c_int, c_uint64),
    "sim_free": (None, c_uint64),
    "sim_fail": (None, c_char_p, c_uint64, c_uint64, c_int),
    "sim_set_capturing": (None, c_int),
    "sim_create_stream": (c_void_p,),
    "sim_delay_stream": (None, c_void_p, c_uint64),
    "sim_download": (c_int, c_void_p, c_uint64, c_uint64, c_void_p),
    "sim_wait_for_stream": (None, c_void_p),
}


class SimInfo(ctypes.Structure):
    _fields_ = counters(
        "capacity_bytes used_bytes locked_host_bytes "
        "reservations fences violations injected_failures"
    )


class SimRuntime:
    """CPU tensors take none of the device's memory, so `allocate` stands in for torch's own."""

    def __init__(self) -> None:
        self._cached_bytes = 0

    def resolve(self, device: object) -> tuple[int, torch.device]:
        if parse_device(device, "cpu"):
            raise UsageError(f"device={device!r} does not exist: the simulator has only device 0")
        return 0, torch.device("cpu")

    def prepare(self, ordinal: int, library: Library) -> None:
        capacity = os.environ.get("AIMDO_SIM_VRAM", "").strip() or DEFAULT_CAPACITY
        self.library = library
        library.declare(_CONTROLS)
        library.aimdo_sim_set_capacity(parse_size(capacity, "AIMDO_SIM_VRAM"))

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        return lambda: 0

    def provoke_allocation(self, ordinal: int, unused_stream: int) -> None:
        self.library.aimdo_sim_allocate(0)

    def idle_cache_bytes(self, ordinal: int) -> int:
        return self._cached_bytes

    def empty_cache(self) -> None:
        size, self._cached_bytes = self._cached_bytes, 0
        self.library.aimdo_sim_free(size)

    def allocate(self, size: int) -> None:
        """As a caching allocator: from the cache, or from the device, or after emptying it."""
        if size <= self._cached_bytes:
            self._cached_bytes -= size
        elif self.library.aimdo_sim_allocate(size):
            self.empty_cache()
            if self.library.aimdo_sim_allocate(size):
                raise torch.OutOfMemoryError(f"the simulated device has no room for {size} bytes")

    def free(self, size: int) -> None:
        self._cached_bytes += size

    def info(self) -> SimInfo:
        info = SimInfo()
        self.library.aimdo_sim_describe(ctypes.byref(info))
        return info
