"""Saves the pages of writable VBARs before they go. native/aimdo.h describes the protocol."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Protocol

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import AimdoError, PageoutError, logger

# Long enough to write gigabytes to a disk. It runs out only in what would be a deadlock.
PATIENCE_SECONDS = 10.0


class Writable(Protocol):
    """A VBAR whose pages may be the only copy of their contents."""

    handle: int
    size: int
    page_bytes: int
    save_page: Callable[[int], object]  # takes the page's offset


class Pageouts:
    """One device's. They run on the thread that wants the room, unless that is in an allocation."""

    def __init__(self, library: Library, device_handle: int) -> None:
        self.lock = threading.RLock()
        self._library, self._handle = library, device_handle
        self._vbars = weakref.WeakSet[Writable]()
        self._thread: threading.Thread | None = None

    def watch(self, vbar: Writable) -> None:
        """From now on no page of `vbar` is evicted until it has been saved."""
        with self.lock:
            self._vbars.add(vbar)
            self._library.aimdo_pageout_set_patience(self._handle, int(PATIENCE_SECONDS * 1e9))
            if not self._thread:
                self._thread = threading.Thread(
                    target=self._serve, name="aimdo-pageout", daemon=True
                )
                self._thread.start()
            self._library.call("vbar_make_writable", vbar.handle)

    def run(self, *, upwards: bool = False) -> bool:
        """Saves and evicts every page that is due. Returns whether there was any."""
        with self.lock:
            return sum(self._page_out(vbar, upwards) for vbar in list(self._vbars)) > 0

    @property
    def possible(self) -> bool:
        return bool(self._vbars)

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._library.aimdo_pageout_set_patience(self._handle, 0)
            thread.join(PATIENCE_SECONDS)

    def _page_out(self, vbar: Writable, upwards: bool) -> int:
        library, offsets = self._library, range(0, vbar.size, vbar.page_bytes)
        due, saved = ((ctypes.c_uint8 * len(offsets))() for _ in range(2))
        try:
            count = library.call("pageout_begin", vbar.handle, due)
            indices = [index for index in range(len(due)) if due[index]]
            for index in indices if upwards else reversed(indices):
                self._save(vbar, offsets[index])
                saved[index] = 1
        finally:
            if any(bytes(due)):  # and not `count`, which an interrupt can leave unset
                library.call("pageout_end", vbar.handle, saved)
        return count

    def _save(self, vbar: Writable, offset: int) -> None:
        try:
            vbar.save_page(offset)
        except Exception as error:
            logger.exception("aimdo: a pageout callback failed, so its page stays on the GPU")
            raise PageoutError(f"could not save the page at offset {offset}: {error!r}") from error

    def _serve(self) -> None:
        while self._library.aimdo_pageout_serve(self._handle):
            # The allocating thread may be in that mode, and only there can its tensors be written.
            torch = sys.modules.get("torch")
            mode = torch.inference_mode() if torch else nullcontext()
            with suppress(AimdoError, SystemExit), mode:  # the core tells whoever waits
                self.run()
