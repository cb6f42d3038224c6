"""Times a model's passes for the verdict, and shows the progress of the first."""

from aimdo_core.base.progress import Progress
from aimdo_core.device.device import Device

from .placement import Placement


class PassTimer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._timed: Placement | None = None
        self._loading: Progress | None = None
        self._uploaded_before = 0

    def begin_pass(self, placement: Placement, *, first: bool) -> None:
        """For one that may upload. While threads overlap, the earliest counts."""
        if not (self._timed and self._timed.in_service):
            self._timed = placement
            placement.begin_timing()
        if first:
            self._uploaded_before = self._device.transfers().uploaded_bytes
            self._loading = Progress("loading weights", placement.size)
            self._device.show_progress = self._show_progress

    def _show_progress(self) -> None:
        if loading := self._loading:
            loading.reach(self._device.transfers().uploaded_bytes - self._uploaded_before)

    def end_pass(self) -> None:
        timed, self._timed = self._timed, None
        if timed:
            timed.end_timing()
        if self._loading:
            self._show_progress()
            self._loading.close()
            self._loading = self._device.show_progress = None
        self._device.history.note()
