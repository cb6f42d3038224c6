"""Host memory that grows in place, and copies to and from files."""

from aimdo_comfyui import _session
from aimdo_comfyui._session import failing_plainly
from aimdo_core.memory import copies
from aimdo_core.memory import host_buffer as core
from aimdo_core.memory.copies import HasFileno, file_span

File = int | HasFileno

__getattr__ = _session.module_attribute


class HostBuffer:
    def __init__(
        self, size: int, prewarm: int = 0, max_grow_size: int = 0, mark_cold: bool = True
    ) -> None:
        self.prewarm, self._cold = prewarm, mark_cold
        capacity = int(max(size, max_grow_size))
        self._buffer = core.HostBuffer(_session.library(), capacity, max(0, int(prewarm)))
        if size:
            self.extend(size)

    @property
    def size(self) -> int:
        return self._buffer.size

    def get_raw_address(self) -> int:
        return self._buffer.address

    @failing_plainly
    def extend(self, size: int, reallocate: bool = False, register: bool = True) -> int:
        if reallocate:
            self._buffer.retract()
        return self._buffer.extend(int(size), locked=register)

    @failing_plainly
    def register(self, offset: int, size: int) -> None:
        self._buffer.lock(offset, size)

    @failing_plainly
    def unregister(self, offset: int) -> None:
        self._buffer.unlock(offset)

    @failing_plainly
    def truncate(self, size: int, do_unregister: bool = True) -> None:
        self._buffer.truncate(int(size), callers_too=do_unregister)

    @failing_plainly
    def read_file_slice(
        self,
        file_obj: File,
        file_offset: int,
        size: int,
        offset: int = 0,
        stream: int = 0,
        device_ptr: int = 0,
        device: int | None = -1,
    ) -> None:
        if size:
            index = -1 if device is None else device
            onward = (_session.device(index), device_ptr, stream) if device_ptr else None
            span = file_span(file_obj, file_offset, size, cold=self._cold)
            copies.file_to_buffer(span, self._buffer, offset, onward)


@failing_plainly
def read_file_to_device(
    file_obj: File,
    file_offset: int,
    size: int,
    stream: int,
    device_ptr: int,
    device: int,
    mark_cold: bool = True,
) -> None:
    if size:
        span = file_span(file_obj, file_offset, size, cold=mark_cold)
        copies.file_to_device(span, _session.device(device), device_ptr, stream)


@failing_plainly
def write_device_to_file(
    file_obj: File, file_offset: int, size: int, stream: int, device_ptr: int, device: int
) -> None:
    if size:
        span = file_span(file_obj, file_offset, size)
        copies.device_to_file(_session.device(device), device_ptr, span, stream)


@failing_plainly
def write_host_to_file(file_obj: File, file_offset: int, size: int, host_ptr: int) -> None:
    if size:
        copies.host_to_file(_session.library(), host_ptr, file_span(file_obj, file_offset, size))


@failing_plainly
def cleanup_file_reader() -> None:
    for device in _session.devices():
        copies.drop_staging(device)
