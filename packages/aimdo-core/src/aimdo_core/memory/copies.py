"""Copies between a file that the caller has open, host memory and device memory."""

import sys
from ctypes import byref
from typing import Protocol

from aimdo_core.backend.native import FileSpan, Library
from aimdo_core.base.errors import UsageError
from aimdo_core.device.client import Client
from aimdo_core.device.device import Device, lock
from aimdo_core.device.sizing import MAX_STAGING_BYTES, Demand

from .host_buffer import HostBuffer


class _Stager(Client):
    """Stands for the copies from files that belong to no model."""

    def demand(self) -> Demand:
        return Demand(least_staging_bytes=MAX_STAGING_BYTES)


_stagers: dict[Device, _Stager] = {}


class HasFileno(Protocol):
    def fileno(self) -> int: ...


def file_span(file: int | HasFileno, offset: int, size: int, *, cold: bool = False) -> FileSpan:
    """An int is a descriptor, or on Windows a handle."""
    if not 0 <= offset <= offset + size < 1 << 63:
        raise UsageError(f"{size} bytes at {offset} are not a span of a file")
    if not isinstance(file, int):
        file = file.fileno()
        if sys.platform == "win32":
            import msvcrt

            file = msvcrt.get_osfhandle(file)
    return FileSpan(file, offset, size, cold)


def _check_address(address: int) -> int:
    if not address or address < 0:
        raise UsageError(f"{address!r} is not an address to copy to or from")
    return address


def file_to_buffer(
    source: FileSpan, buffer: HostBuffer, offset: int, onward: tuple[Device, int, int] | None
) -> None:
    """`onward` is a device, an address there and a stream, on which to queue a copy as well."""
    library = buffer.library
    with buffer.pieces(offset, source.size) as pieces:
        library.call("copy_file_to_host", byref(source), buffer.address + offset)
        if not onward:
            return
        device, destination, stream = onward
        for begin, end in pieces:
            there = _check_address(destination) + begin - offset
            here = buffer.address + begin
            library.call("copy_host_to_device", device.handle, here, end - begin, there, stream)


def host_to_file(library: Library, source: int, destination: FileSpan) -> None:
    library.call("copy_host_to_file", byref(destination), _check_address(source))


def file_to_device(source: FileSpan, device: Device, destination: int, stream: int) -> None:
    _check_address(destination)
    _keep_staging(device)
    device.library.call("copy_file_to_device", device.handle, byref(source), destination, stream)


def device_to_file(device: Device, source: int, destination: FileSpan, stream: int) -> None:
    _check_address(source)
    device.library.call("copy_device_to_file", device.handle, byref(destination), source, stream)


def _keep_staging(device: Device) -> None:
    if device not in _stagers:
        with lock:
            device.admit(_stagers.setdefault(device, _Stager()))
            device.replan()


def drop_staging(device: Device) -> None:
    """Until the next copy from a file to that device."""
    with lock:
        if stager := _stagers.pop(device, None):
            device.clients.discard(stager)
        device.replan()
