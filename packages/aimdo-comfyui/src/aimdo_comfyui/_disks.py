"""Asks Windows which disks hold a file, and how they are connected."""

import ctypes
import struct
import uuid
from ctypes import byref, c_ulong, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

NVME = 17
# ATAPI, ATA and SATA. Any other bus may have anything behind it.
SLOW_BUSES = (2, 3, 11)
# PCIe generation, and lanes.
FAST_LINKS = ((3, 4), (4, 4), (5, 2), (5, 4))

GET_VOLUME_DISK_EXTENTS, QUERY_PROPERTY, GET_DEVICE_NUMBER = 0x560000, 0x2D1400, 0x2D1080
BUS_TYPE_OFFSET, EXTENT_BYTES = 28, 24
SHARE_ALL, OPEN_EXISTING = 7, 3
DISK_INTERFACE = uuid.UUID("53f56307-b6bf-11d0-94f2-00a0c91efb8b").bytes_le
_PCI = uuid.UUID("3ab22e31-8264-4b4e-9af5-a8d2d8e33e62").bytes_le
LINK_SPEED, LINK_WIDTH = (_PCI + struct.pack("<I", number) for number in (9, 10))
INSTANCE_ID = uuid.UUID("78c34fc8-104a-4aca-9ea4-524d52996e57").bytes_le + struct.pack("<I", 256)
BUFFER_SIZE = 1 << 15


class Disk(NamedTuple):
    bus: int
    link: tuple[int, ...] | None


def _is_fast(disk: Disk) -> bool | None:
    if disk.bus == NVME:
        return disk.link in FAST_LINKS
    return False if disk.bus in SLOW_BUSES else None


def are_fast(disks: list[Disk]) -> bool | None:
    verdicts = set(map(_is_fast, disks))
    return None if None in verdicts or not verdicts else all(verdicts)


def _system(name: str) -> Any:
    return vars(ctypes)["WinDLL"](name)  # a copy of our own, whose declarations we may change


def _require(succeeded: object) -> None:
    if not succeeded:
        raise OSError("Windows would not describe a disk")


def _control(device: str, code: int, question: bytes = b"") -> bytes:
    kernel = _system("kernel32")
    kernel.CreateFileW.restype = c_void_p
    handle = c_void_p(kernel.CreateFileW(device, 0, SHARE_ALL, None, OPEN_EXISTING, 0, None))
    _require(handle.value != c_void_p(-1).value)
    answer, size = ctypes.create_string_buffer(BUFFER_SIZE), c_ulong()
    try:
        _require(
            kernel.DeviceIoControl(
                handle,
                code,
                question or None,
                len(question),
                answer,
                len(answer),
                byref(size),
                None,
            )
        )
    finally:
        kernel.CloseHandle(handle)
    return answer.raw


def _interface_of(number: int) -> str:
    names = ctypes.create_unicode_buffer(BUFFER_SIZE)
    _require(
        not _system("cfgmgr32").CM_Get_Device_Interface_ListW(
            DISK_INTERFACE, None, names, len(names), 0
        )
    )
    for name in filter(None, "".join(names).split("\0")):
        if struct.unpack_from("<4xI", _control(name, GET_DEVICE_NUMBER))[0] == number:
            return name
    raise OSError(f"disk {number} has no interface")


def _link_of(number: int) -> tuple[int, ...]:
    """That of the disk's controller."""
    manager, instance = _system("cfgmgr32"), ctypes.create_unicode_buffer(BUFFER_SIZE)
    disk, controller = c_ulong(), c_ulong()

    def read(function: Any, owner: object, key: bytes, value: Any) -> Any:
        size = c_ulong(ctypes.sizeof(value))
        _require(not function(owner, key, byref(c_ulong()), byref(value), byref(size), 0))
        return value.value

    read(manager.CM_Get_Device_Interface_PropertyW, _interface_of(number), INSTANCE_ID, instance)
    _require(not manager.CM_Locate_DevNodeW(byref(disk), instance, 0))
    _require(not manager.CM_Get_Parent(byref(controller), disk, 0))
    keys = (LINK_SPEED, LINK_WIDTH)
    return tuple(read(manager.CM_Get_DevNode_PropertyW, controller, key, c_ulong()) for key in keys)


def _describe(number: int) -> Disk:
    descriptor = _control(rf"\\.\PhysicalDrive{number}", QUERY_PROPERTY, bytes(12))
    (bus,) = struct.unpack_from("<I", descriptor, BUS_TYPE_OFFSET)
    return Disk(bus, _link_of(number) if bus == NVME else None)


def disks_under(path: Path) -> list[Disk]:
    kernel = _system("kernel32")
    mount, volume = (ctypes.create_unicode_buffer(BUFFER_SIZE) for _ in range(2))
    _require(kernel.GetVolumePathNameW(str(path), mount, len(mount)))
    _require(kernel.GetVolumeNameForVolumeMountPointW(mount, volume, len(volume)))
    extents = _control(volume.value.rstrip("\\"), GET_VOLUME_DISK_EXTENTS)
    (count,) = struct.unpack_from("<I", extents)
    numbers = {struct.unpack_from("<I", extents, 8 + EXTENT_BYTES * i)[0] for i in range(count)}
    return [_describe(number) for number in numbers]
