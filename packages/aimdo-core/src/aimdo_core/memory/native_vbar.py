"""The one owner of a native VBAR's handle. native/aimdo.h documents each call."""

import ctypes
import functools
import weakref
from collections import Counter
from collections.abc import Callable

from aimdo_core.backend.exhaustion import taking_device_memory
from aimdo_core.backend.native import Library, VbarInfo
from aimdo_core.base import background
from aimdo_core.device.client import Client
from aimdo_core.device.device import Device

from .views import Views


def _list_pages(library: Library, handle: int, count: int) -> list[int]:
    flags = (ctypes.c_uint8 * count)()
    library.aimdo_vbar_list_pages(handle, flags)
    return list(flags)


class NativeVbar:
    def __init__(
        self, device: Device, size: int, page_bytes: int, *, movable: bool = False
    ) -> None:
        self.device, self.size, self.page_bytes = device, size, page_bytes
        self.closed = False
        self._library = library = device.library
        handle = ctypes.c_void_p()

        def destroy() -> None:
            if handle:
                library.call("vbar_destroy", handle)
                handle.value = None

        self.destroy = destroy  # for an owner that cannot wait for its collection
        background.after_collection(self, destroy)  # first, so that an interrupt cannot lose it
        create = "vbar_create_movable" if movable else "vbar_create"
        library.call(create, device.handle, size, page_bytes, ctypes.byref(handle))
        self.handle = handle.value or 0

    def describe(self) -> VbarInfo:
        return self._library.describe(VbarInfo, "vbar_describe", self.handle)

    def held_bytes(self) -> int:
        return int(self.describe().resident_bytes)

    def watermark(self) -> int:
        return int(self.describe().watermark_bytes)

    def list_pages(self) -> list[int]:
        """1 for each that is resident, plus 2 if it is pinned."""
        return _list_pages(self._library, self.handle, -(-self.size // self.page_bytes))

    def lasting_spare_bytes(self) -> int:
        return int(self._library.aimdo_vbar_lasting_spare_bytes(self.handle))

    def hold(self, offset: int, size: int) -> None:
        with taking_device_memory():
            self._library.call("vbar_hold", self.handle, offset, size)

    def check_pinned(self, offset: int, size: int) -> None:
        self._library.call("vbar_check_pinned", self.handle, offset, size)

    def prioritize(self) -> None:
        self._library.call("vbar_prioritize", self.handle)

    def deprioritize(self) -> None:
        self._library.call("vbar_deprioritize", self.handle)

    def set_watermark(self, size: int) -> None:
        self._library.call("vbar_set_watermark", self.handle, size)

    def set_floor(self, size: int) -> None:
        self._library.call("vbar_set_floor", self.handle, size)

    def make_brief(self) -> None:
        self._library.call("vbar_make_brief", self.handle)

    def shed(self, size: int) -> None:
        self._library.call("vbar_shed", self.handle, size)

    def recover(self, bonus_bytes: int = 0) -> None:
        self._library.call("vbar_recover", self.handle, bonus_bytes)

    def close(self) -> None:
        with self.device.pageouts.lock:
            self._library.call("vbar_close", self.handle)
        self.closed = True


class UsersVbar(NativeVbar, Client):
    """One that its user fills, and whose pages count as resident in the process's figures."""

    save_page: Callable[[int], object]

    def __init__(self, device: Device, size: int, page_bytes: int) -> None:
        super().__init__(device, size, page_bytes)
        base = self.describe().address
        pages = functools.partial(_list_pages, self._library, self.handle, -(-size // page_bytes))

        def has_memory(address: int, length: int) -> bool:
            first, last = ((at - base) // page_bytes for at in (address, address + length - 1))
            flags = pages()
            return 0 <= first <= last < len(flags) and all(flags[first : last + 1])

        self.views = Views(has_memory)
        # The latest finaliser runs first, so this is done before the memory is freed. The first is
        # prompt, and the second cannot be interrupted.
        background.after_collection(self, self.views.cut_off)
        weakref.finalize(self, self.views.cut_off).atexit = False
        device.admit(self)

    def close(self) -> None:
        self.views.before_closing()
        super().close()
        self.views.after_closing()

    def figures(self) -> Counter[str]:
        return Counter(resident_bytes=self.held_bytes())

    def make_writable(self, save_page: Callable[[int], object]) -> None:
        """From now on no page is evicted until `save_page(its offset)` has returned."""
        self.save_page = save_page
        self.device.pageouts.watch(self)
