"""One use of a segment at a device address, and the slots that grant it.

Decoding is as fast as the host, so every attribute and call here shows in its tokens/s.
"""

import ctypes
from collections.abc import Iterable
from typing import Any, Protocol

from aimdo_core.backend.native import CLOSED, Access
from aimdo_core.base.errors import AimdoError
from aimdo_core.device.device import Device
from aimdo_core.device.workspaces import Workspace
from aimdo_core.sources.source import Source

_AS_HELD = Access.AS_HELD  # looking a member up is slow


class Lease(Protocol):
    """The true bytes are at `address`, for work that is queued on its stream until the release."""

    __slots__ = ()

    @property
    def address(self) -> int: ...

    def release(self) -> None:
        """Once, on the thread that took it."""


class Owner(Protocol):
    """A slot's placement."""

    has_filled_homes: bool

    def count_bypass(self, size: int) -> None:
        """Of bytes that were uploaded past the ring."""


class UnplacedError(Exception):
    """The segment has no slot, or that has been dropped meanwhile. It must be placed."""


class Slot:
    """A segment's entry in a placement's native table, which is dropped when this is collected.

    It is its own lease for the usual use, at its first home and on the stream that placed it.
    """

    __slots__ = (
        "__weakref__", "_device", "_stream", "_unpin", "address", "handle", "pin", "placement",
        "pointer", "release_at", "source",
    )  # fmt: skip

    def __init__(
        self, device: Device, handle: int, home: int, source: Source, placement: Owner
    ) -> None:
        self.handle, self.release_at = handle, device.library.aimdo_weight_release
        self.address, self._stream = home, device.current_stream()
        self._device, self.source = device, source
        self.placement = placement  # which it keeps alive
        # `pin(pointer)` leases its home if nothing streams: it gives the address, or else 0.
        self.pin: Any = device.library.pin_weight
        self._unpin = device.library.unpin_weight
        self.pointer = ctypes.c_void_p.from_param(handle)

    def pinned_at(self, address: int) -> Lease:
        return _Pinned(address, self, self._stream)

    def release(self) -> None:
        if self._unpin(self.pointer):
            return
        if status := self.release_at(self.handle, self.address, self._stream):
            raise self.error(status)

    def lease(self, access: Access, stream: int) -> Lease | None:
        """None if there is no room just now."""
        address = self._device.library.acquire[access](self.handle, stream)
        if address > 0:
            if address == self.address and stream == self._stream:
                return self
            return _Pinned(address, self, stream)
        self._check(address)
        return None

    def bring_back(self) -> None:
        """What has been written on the device, to its source."""
        self._check(self._device.library.aimdo_weight_bring_back(self.handle))

    def is_resident(self) -> bool:
        return bool(self._device.library.aimdo_weight_is_resident(self.handle))

    def needs_no_ram(self) -> bool:
        """Whether it is resident, so that writing to it would make its RAM useless."""
        return bool(self._device.library.aimdo_weight_needs_no_ram(self.handle))

    def will_write(self, lease: Lease) -> bool:
        """False if it has been dropped since that was taken."""
        device = self._device
        status = device.library.aimdo_weight_will_write(
            self.handle, lease.address, device.current_stream()
        )
        self._check(0 if status == CLOSED else status)
        return not status

    def _check(self, status: int) -> None:
        if status == CLOSED:
            raise UnplacedError
        if status:
            raise self.error(status)

    def error(self, status: int) -> AimdoError:
        return self.source.failure(self._device.library.error(status))


class UnpackingSlot(Slot):
    """For stored bytes that are not the true ones. They are pinned only while being unpacked."""

    __slots__ = ("_pin_stored", "_skew", "_unpack", "_workspace_bytes")

    def __init__(
        self, device: Device, handle: int, home: int, source: Source, placement: Owner
    ) -> None:
        super().__init__(device, handle, home, source, placement)
        assert source.unpack
        self._pin_stored, self.pin = self.pin, None
        self._unpack, self._skew = source.unpack, device.runtime.skew_for(source.misalignment)
        self._workspace_bytes = self._skew + source.workspace_bytes

    def lease(self, access: Access, stream: int) -> Lease | None:
        if access is _AS_HELD:
            held = Slot.lease(self, access, stream)
            return held and StoredLease(held, self.source)
        # First, so that nothing is pinned while weights give way to it.
        workspace = self._device.workspaces.take(stream, self._workspace_bytes)
        stored: Lease | None
        if not access and (home := self._pin_stored(self.pointer)):
            stored = self if home == self.address else self.pinned_at(home)
        elif not (stored := Slot.lease(self, access, stream)):
            return None
        address = workspace.address + self._skew
        self._unpack(stored.address, address, stream)
        stored.release()
        return Unpacked(address, self._device, workspace, stream, stored.address)


class DerivingSlot(Slot):
    """For a home that holds the true bytes. They are derived there from stored ones, which pass
    through the ring. A weight with no room is derived into a workspace instead."""

    __slots__ = ()

    def lease(self, access: Access, stream: int) -> Lease | None:
        device = self._device
        is_captured = bool(device.recording) and device.captures_this_stream()
        if home := Slot.lease(self, access, stream):
            # A graph's launch fills its homes.
            if not is_captured and device.library.aimdo_weight_needs_deriving(self.handle):
                self._derive_at(home.address, self._lease_stored(stream), stream)
                self._check(device.library.aimdo_weight_mark_derived(self.handle, stream))
                self.placement.has_filled_homes = True
            return home
        if access is Access.HOME or (access >= Access.IF_ROOM and not is_captured):
            return None
        if access is _AS_HELD:
            stored = self._lease_stored(stream)
            return stored and StoredLease(stored, self.source)
        workspace = device.workspaces.take(stream, self.source.size)
        stored = self._lease_stored(stream)
        if is_captured and not stored:
            return Slot.lease(self, Access.HOME, stream)
        self._derive_at(workspace.address, stored, stream)
        return Unpacked(workspace.address, device, workspace, stream, 0)

    def _lease_stored(self, stream: int) -> Lease | None:
        address = self._device.library.aimdo_weight_acquire_stored(self.handle, stream)
        self._check(min(address, 0))
        return _Pinned(address, self, stream) if address else None

    def _derive_at(self, address: int, stored: Lease | None, stream: int) -> None:
        from aimdo_core.torch_compat.plain_tensors import bytes_at  # needs torch

        device, source = self._device, self.source
        assert source.unpack
        if stored:
            source.unpack(stored.address, address, stream)
            stored.release()
        else:
            source.fill(device, bytes_at(address, source.size, device.torch_device))
            self.placement.count_bypass(source.stored_bytes)


class StoredLease:
    """Of bytes that have yet to be unpacked, as `source` says."""

    def __init__(self, lease: Lease, source: Source) -> None:
        self.address, self.source, self._lease = lease.address, source, lease

    def release(self) -> None:
        self._lease.release()


class _Pinned:
    __slots__ = ("_slot", "_stream", "address")

    def __init__(self, address: int, slot: Slot, stream: int) -> None:
        self.address = address
        self._slot = slot
        self._stream = stream

    def release(self) -> None:
        slot = self._slot
        if status := slot.release_at(slot.handle, self.address, self._stream):
            raise slot.error(status)


class Unpacked:
    __slots__ = ("_workspaces", "address", "stored_at", "stream", "workspace")

    def __init__(
        self, address: int, device: Device, workspace: Workspace, stream: int, stored_at: int
    ) -> None:
        self.address, self.stream, self.workspace = address, stream, workspace
        self.stored_at = stored_at
        # cudaMallocAsync ends the process if what a graph has allocated is freed after the capture.
        self._workspaces = None if device.recording else device.workspaces

    def release(self) -> None:
        if self._workspaces:
            self._workspaces.give_back(self.stream, self.workspace)


def release_all(leases: Iterable[Lease]) -> None:
    failure = None
    for lease in leases:
        try:
            lease.release()
        except AimdoError as error:
            failure = error
    if failure:
        raise failure
