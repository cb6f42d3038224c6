"""A model's weights as the native core knows them: one VBAR, and one table of weights.

Only the weights' homes can change. A new page size or host copy means a new placement, and the
old one lasts as long as some thread holds a lease on it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aimdo_core.backend.native import Pass, TransferInfo, VbarInfo, WeightSpec
from aimdo_core.base import background
from aimdo_core.device.device import Device
from aimdo_core.memory.vbar import describe_vbar

from .layout import Layout

if TYPE_CHECKING:
    from .weight import Weight


def _home(weight: Weight, offset: int) -> int:
    return offset + weight.footprint - weight.stored_bytes


class Placement:
    def __init__(
        self, device: Device, weights: Sequence[Weight], layout: Layout, page_bytes: int
    ) -> None:
        self._device = device
        self._library = library = device.library
        self.size = layout.size
        self.page_bytes = page_bytes
        self.weight_count = len(weights)
        self.in_service = False  # from when every weight knows of it, until it begins to close
        self.saved_bytes = sum(weight.size - weight.stored_bytes for weight in weights)
        # Uploads read this memory until the native table is closed.
        self._hosts = hosts = [weight.extent or weight.packed or weight.host for weight in weights]
        specs = (WeightSpec * len(weights))()
        for index, (weight, offset) in enumerate(zip(weights, layout.offsets, strict=True)):
            extent, host = weight.extent, weight.packed.data if weight.packed else weight.host
            specs[index] = WeightSpec(
                source=extent.offset if extent else host.data_ptr(),
                file=extent.file.handle if extent else None,
                size=weight.stored_bytes,
                offset=_home(weight, offset),
                page_locked=weight.page_locked,
                used_before=weight.work > 0,
                looked_up=weight.looked_up,
            )

        vbar, table = ctypes.c_void_p(), ctypes.c_void_p()

        def destroy() -> None:
            if table:
                library.check(library.aimdo_weights_destroy(table))
                table.value = None
            hosts.clear()
            if vbar:
                library.check(library.aimdo_vbar_destroy(vbar))

        background.after_collection(self, destroy)  # first, so that an interrupt loses neither
        library.check(
            library.aimdo_vbar_create(device.handle, self.size, page_bytes, ctypes.byref(vbar))
        )
        library.check(library.aimdo_weights_create(vbar, specs, len(weights), ctypes.byref(table)))
        self._vbar, self._table = vbar.value or 0, table.value or 0

    def handle_of(self, index: int) -> int:
        return int(self._library.aimdo_weights_at(self._table, index))

    def move(self, weights: Sequence[Weight], layout: Layout) -> bool:
        """Keeps pages and page locks, as a new placement would not. False if any is leased."""
        homes = (ctypes.c_uint64 * self.weight_count)()
        for weight, offset in zip(weights, layout.offsets, strict=True):
            homes[weight.index] = _home(weight, offset)
        moved = self._library.aimdo_weights_move(self._table, homes)
        self._library.check(moved)
        return bool(moved)

    def residency(self) -> VbarInfo:
        return describe_vbar(self._library, self._vbar)

    def transfers(self) -> TransferInfo:
        return self._device.transfers(self._table)

    def resident_bytes(self) -> int:
        return int(self._library.aimdo_weights_list_resident(self._table, None))

    def list_resident(self) -> list[int]:
        """1 or 0, by the index of each weight."""
        flags = (ctypes.c_uint8 * self.weight_count)()
        self._library.aimdo_weights_list_resident(self._table, flags)
        return list(flags)

    def begin_timing(self) -> None:
        self._library.aimdo_weights_begin_pass(self._table, self._device.current_stream())

    def end_timing(self) -> None:
        self._library.aimdo_weights_end_pass(self._table, self._device.current_stream())

    def last_pass(self) -> Pass:
        timed = Pass()
        self._library.aimdo_weights_describe_pass(self._table, ctypes.byref(timed))
        return timed

    def is_short(self) -> bool:
        return bool(self.residency().watermark_bytes < self.size)

    def set_watermark(self, size: int) -> None:
        self._library.check(self._library.aimdo_vbar_set_watermark(self._vbar, size))

    def deprioritize(self) -> None:
        self._library.check(self._library.aimdo_vbar_deprioritize(self._vbar))

    def lasting_spare_bytes(self) -> int:
        return int(self._library.aimdo_vbar_lasting_spare_bytes(self._vbar))

    def recover(self, bonus_bytes: int) -> None:
        self._library.check(self._library.aimdo_vbar_recover(self._vbar, bonus_bytes))

    def settle(self) -> None:
        self._library.check(self._library.aimdo_weights_settle(self._table))

    def close(self) -> None:
        self.in_service = False
        self._library.check(self._library.aimdo_weights_close(self._table))
        self._hosts.clear()
