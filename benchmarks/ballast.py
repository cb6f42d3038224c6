"""A card of a chosen size."""

import ctypes
import sys
import time

GIB = 1 << 30


class Ballast:
    """Makes a smaller card by holding the rest. A worker's context comes out of its share."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.held = ctypes.c_uint64()
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.free_bytes = self.measure()

    def call(self, name, *arguments):
        if code := getattr(self.driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    def measure(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def hold_all_but(self, free_bytes):
        size = ctypes.c_size_t(self.measure() - free_bytes)
        self.call("cuMemAlloc_v2", ctypes.byref(self.held), size)

    def release(self):
        if self.held.value:
            self.call("cuMemFree_v2", self.held)
            self.held.value = 0

    def leave(self, card_bytes):
        """For a process that has yet to start. 0 leaves the whole card."""
        self.release()
        # The last worker's memory comes back a moment after it exits.
        deadline = time.monotonic() + 30
        while self.measure() < self.free_bytes - GIB // 16 and time.monotonic() < deadline:
            time.sleep(0.1)
        if card_bytes:
            self.hold_all_but(card_bytes)
