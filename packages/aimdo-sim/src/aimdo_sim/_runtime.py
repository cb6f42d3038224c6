"""CPU torch as the simulated device's compute."""

from ctypes import c_int, c_uint64

import torch

from aimdo_core.backend.native import Library, declare
from aimdo_core.backend.runtime import parse_device
from aimdo_core.backend.tensor_memory import TensorMemory
from aimdo_core.base.errors import UsageError

from ._controls import power_on
from ._host_compute import HostCompute


class _Counted(TensorMemory):
    """See native/sim_tensors.c."""

    page_bytes = 2 << 20

    def __init__(self, controls: Library) -> None:
        self._controls = controls

    def is_vram(self, address: int) -> bool:
        return bool(self._controls.aimdo_sim_is_counted(address))

    def is_exhaustion(self, error: RuntimeError) -> bool:
        return "DefaultCPUAllocator: can't allocate memory" in str(error)


class SimRuntime(HostCompute):
    """Only large tensors take the device's memory, and only while a model runs. `allocate` stands
    in for the rest of torch's, and for its cache."""

    def __init__(self) -> None:
        self._cached_bytes = self._live_bytes = 0
        self.card_count = 1
        self.shared_name: str | None = None

    def ordinals(self) -> list[int]:
        return list(range(self.card_count))

    def resolve(self, device: object) -> tuple[int, torch.device]:
        ordinal = parse_device(device, "cpu") or 0
        if ordinal not in self.ordinals():
            raise UsageError(f"device={device!r} does not exist: the simulator has only device 0")
        return ordinal, torch.device("cpu")

    def identity(self, ordinal: int) -> str | None:
        return self.shared_name

    def prepare(self, ordinal: int, library: Library) -> None:
        self.controls = library
        declare(
            library,
            {
                "sim_allocate": (c_int, c_uint64),
                "sim_provoke": (None, c_int),
                "sim_set_capturing": (None, c_int),
                "sim_count_tensors": (c_int,),
                "sim_count_this_thread": (None, c_int),
                "sim_is_counted": (c_int, c_uint64),
            },
        )
        power_on(library)

    def tensor_memory(self, ordinal: int, unused_stream: int) -> TensorMemory:
        if ordinal == 0 and self.controls.aimdo_sim_count_tensors():
            return _Counted(self.controls)
        return super().tensor_memory(ordinal, unused_stream)

    def provoke_allocation(self, ordinal: int, unused_stream: int) -> None:
        self.controls.aimdo_sim_provoke(ordinal)

    def reserved_bytes(self, ordinal: int) -> int:
        return self._live_bytes + self._cached_bytes

    def idle_cache_bytes(self, ordinal: int) -> int:
        return self._cached_bytes

    def empty_cache(self) -> None:
        size, self._cached_bytes = self._cached_bytes, 0
        self.controls.aimdo_sim_free(size)

    def allocate(self, size: int) -> None:
        """As a caching allocator: from the cache, or from the device, or after emptying it."""
        if size <= self._cached_bytes:
            self._cached_bytes -= size
        elif self.controls.aimdo_sim_allocate(size):
            self.empty_cache()
            if self.controls.aimdo_sim_allocate(size):
                raise torch.OutOfMemoryError(f"the simulated device has no room for {size} bytes")
        self._live_bytes += size

    def free(self, size: int) -> None:
        self._live_bytes -= size
        self._cached_bytes += size

    def set_capturing(self, capturing: bool) -> None:
        self.controls.aimdo_sim_set_capturing(capturing)
