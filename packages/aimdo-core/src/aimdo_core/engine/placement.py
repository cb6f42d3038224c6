"""A model's layout as the native core knows it: one VBAR, and one table of segments.

Only the segments' homes can change. A new page size or source means a new placement, and the old
one lasts as long as some thread holds a lease on it.
"""

import ctypes
from collections.abc import Sequence

from aimdo_core.backend.native import Pass, TransferInfo, VbarInfo, WeightSpec
from aimdo_core.base import background
from aimdo_core.device.device import Device
from aimdo_core.memory.native_vbar import NativeVbar
from aimdo_core.sources.source import Source

from .layout import Layout
from .lease import Slot, WideningSlot
from .segment import Segment


def skew_at_home(source: Source, device: Device) -> int:
    """Kernels read a home directly, unless it is widened first."""
    return 0 if source.widen else device.runtime.skew_for(source.misalignment)


class Placement:
    def __init__(
        self, device: Device, segments: Sequence[Segment], layout: Layout, page_bytes: int
    ) -> None:
        self._device = device
        self._library = library = device.library
        self.size = layout.size
        self.page_bytes = page_bytes
        self.segment_count = len(segments)
        self.in_service = False  # from when every segment knows of it, until it begins to close
        self.saved_bytes = sum(segment.size - segment.stored_bytes for segment in segments)
        # Uploads read these until the native table is closed.
        self._sources = sources = [segment.source for segment in segments]
        specs = (WeightSpec * len(segments))()
        for index, (segment, offset) in enumerate(zip(segments, layout.offsets, strict=True)):
            location = segment.source.locate()
            specs[index] = WeightSpec(
                source=location.start,
                file=location.file,
                size=segment.stored_bytes,
                offset=offset + skew_at_home(segment.source, device),
                page_locked=location.page_locked,
                used_before=segment.work > 0,
                looked_up=segment.looked_up,
            )

        self.vbar = vbar = NativeVbar(device, self.size, page_bytes)
        table = ctypes.c_void_p()

        def destroy() -> None:
            if table:
                library.check(library.aimdo_weights_destroy(table))
                table.value = None
            sources.clear()
            vbar.destroy()

        background.after_collection(self, destroy)  # first, so that an interrupt cannot lose it
        library.check(
            library.aimdo_weights_create(vbar.handle, specs, len(specs), ctypes.byref(table))
        )
        self._table = table.value or 0

    def slot_at(self, index: int) -> Slot:
        source, handle = self._sources[index], self._library.aimdo_weights_at(self._table, index)
        return (WideningSlot if source.widen else Slot)(self._device, handle, source, self)

    def move(self, segments: Sequence[Segment], layout: Layout) -> bool:
        """Keeps pages and page locks, as a new placement would not. False if any is leased."""
        homes = (ctypes.c_uint64 * self.segment_count)()
        for segment, offset in zip(segments, layout.offsets, strict=True):
            homes[segment.index] = offset + skew_at_home(segment.source, self._device)
        moved = self._library.aimdo_weights_move(self._table, homes)
        self._library.check(moved)
        return bool(moved)

    def residency(self) -> VbarInfo:
        return self.vbar.describe()

    def transfers(self) -> TransferInfo:
        return self._device.transfers(self._table)

    def resident_bytes(self) -> int:
        return int(self._library.aimdo_weights_list_resident(self._table, None))

    def list_resident(self) -> list[int]:
        """1 or 0, by the index of each segment."""
        flags = (ctypes.c_uint8 * self.segment_count)()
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

    def settle(self) -> None:
        self._library.check(self._library.aimdo_weights_settle(self._table))

    def close(self) -> None:
        self.in_service = False
        self._library.check(self._library.aimdo_weights_close(self._table))
        self._sources.clear()
