"""The RAM of a weight that kernels write to. It lags behind for as long as that is resident."""

from collections.abc import Callable

from aimdo_core.backend.native import Library
from aimdo_core.device.registry import check_not_forked
from aimdo_core.memory.huge_pages import bytes_in_huge_pages
from aimdo_core.torch_compat.plain_mode import in_plain_mode

from .ram import Ram
from .source import Location, Source


class Written(Ram):
    def __init__(self, library: Library, like: Source, bring_back: Callable[[], None]) -> None:
        """It is empty, and takes no RAM until it is filled."""
        host = in_plain_mode(bytes_in_huge_pages)(library, like.size, blank=True)
        super().__init__(host, misalignment=like.misalignment)
        self._bring_back = bring_back

    def locate(self) -> Location:
        return super().locate()._replace(writable=True)

    def bring_up_to_date(self) -> None:
        check_not_forked()
        self._bring_back()
