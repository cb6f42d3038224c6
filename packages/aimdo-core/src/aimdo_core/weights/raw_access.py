"""What the program has of one weight's memory: pointers, storages and arrays.

A write through those leaves no trace, so it is looked for before the weight is next used.
"""

from collections.abc import Callable

import torch

from aimdo_core.engine.model import Model
from aimdo_core.engine.segment import Segment
from aimdo_core.memory.file_view import FileView
from aimdo_core.memory.watch import Watch
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.ram import Ram
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.internals import inference_mode

Write = Callable[[Callable[[torch.Tensor], object]], None]


class RawAccess:
    """Needs the weight's write lock."""

    __slots__ = ("_is_busy", "_view", "has_written", "view_is_unseen", "was_exported", "watches")

    def __init__(self) -> None:
        self.was_exported = False  # its RAM, since its last lease
        self.watches: list[Watch] = []
        self.has_written = False  # as a watch has seen
        # It is kept, since libraries tell weights apart by the addresses of their storages.
        self._view: tuple[FileView, Extent] | None = None
        self.view_is_unseen = self._is_busy = False

    def export_view(self, source: Source) -> torch.Tensor | None:
        """Of a weight that is in a file."""
        if not (isinstance(source, Extent) and source.may_be_viewed()):
            return None
        if not (view := self._view[0] if self._view else source.view()):
            return None
        self._view, self.view_is_unseen = (view, source), True
        return view.bytes()

    def pass_on(self, model: Model, segment: Segment, write: Write) -> None:
        if self._is_busy:
            return
        try:
            self._is_busy = True
            self._take_view(model, segment)
            for watch in self.watches:
                watch.look()
            for watch in self.watches:
                while watch.changes:
                    self.has_written = True
                    write(watch.changes[0].apply)
                    del watch.changes[0]
            self.watches = [watch for watch in self.watches if watch.is_on or watch.changes]
        finally:
            self._is_busy = False

    def after_write(self, refill_home: Callable[[], None]) -> None:
        """A later upload must not be taken for a kernel's write, nor undo one."""
        self._view, was_busy = None, self._is_busy
        if any(watch.is_on for watch in self.watches):
            try:
                self._is_busy = True
                refill_home()
            finally:
                self._is_busy = was_busy
            for watch in self.watches:
                watch.start_again()

    def _take_view(self, model: Model, segment: Segment) -> None:
        """It becomes the weight's RAM if it has been written to, or still may be."""
        if self.view_is_unseen and self._view:
            view, extent = self._view
            extent.check_unchanged()  # or reading the view might end the process
            is_held = id(segment) in model.exported
            if is_held or not (view.is_unwritten() or extent.holds(view.bytes())):
                view.detach()
                with model.lock, inference_mode(False):
                    ram = Ram(view.bytes(), misalignment=extent.misalignment)
                    model.packing.note_edit()
                    model.change_source(segment, ram)
                    model.invalidate(segment)
                self._view, self.was_exported = None, True
        self.view_is_unseen = False
