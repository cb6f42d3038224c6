"""Calls HIP past the plugin, be it the fake or the real one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64

BLOCKING, NON_BLOCKING = 0, 1
PORTABLE, RELAXED = 1, 2
PINNED, ON_DEVICE, READ_WRITE = 1, 1, 3
# A call that is held up lasts for ever. One that is not has far longer than it needs.
GLANCE_SECONDS, PATIENCE_SECONDS = 0.3, 10


class Hip:
    def __init__(self, library, ordinal):
        self.library, self.ordinal = library, ordinal
        self.access = (c_int * 3)(ON_DEVICE, ordinal, READ_WRITE)

    @property
    def release(self):
        """HIP's version, as (7, 2)."""
        return divmod(self.make("hipRuntimeGetVersion") // 100_000, 100)

    def code_of(self, name, *arguments):
        """Leaves the thread on the device that it had, and with no error."""
        previous = c_int()
        self.library.hipGetDevice(byref(previous))
        self.library.hipSetDevice(self.ordinal)
        wide = [c_uint64(each) if isinstance(each, int) else each for each in arguments]
        code = getattr(self.library, name)(*wide)
        self.library.hipGetLastError()
        self.library.hipSetDevice(previous)
        return code

    def call(self, name, *arguments):
        code = self.code_of(name, *arguments)
        assert code == 0, f"{name} gave {code}"

    def make(self, name, *arguments):
        """For a call whose first argument receives its result."""
        made = c_uint64()
        self.call(name, byref(made), *arguments)
        return made.value

    def create_stream(self, flags=NON_BLOCKING):
        return self.make("hipStreamCreateWithFlags", flags)

    def reserve(self, size):
        return self.make("hipMemAddressReserve", size, 0, 0, 0)

    def create_page(self, size):
        return self.make("hipMemCreate", size, (c_int * 8)(PINNED, 0, ON_DEVICE, self.ordinal), 0)

    def map_page(self, address, size):
        self.call("hipMemMap", address, size, 0, self.create_page(size), 0)
        self.call("hipMemSetAccess", address, size, self.access, 1)

    def read(self, address, size):
        seen = ctypes.create_string_buffer(size)
        self.call("hipMemcpyDtoHAsync", seen, address, size, None)
        self.call("hipStreamSynchronize", None)
        return seen.raw

    def write(self, address, content):
        self.call("hipMemcpyHtoDAsync", address, content, len(content), None)
        self.call("hipStreamSynchronize", None)

    @contextmanager
    def relaxed(self):
        """The mode in which the plugin makes its calls."""
        mode = c_int(RELAXED)
        self.call("hipThreadExchangeStreamCaptureMode", byref(mode))
        yield
        self.call("hipThreadExchangeStreamCaptureMode", byref(mode))


class LongKernel:
    """Keeps a stream busy for as long as it is entered. Calls that might wait for it are started
    on other threads, and are over when it has been left."""

    def __init__(self, rig, stream=None):
        self._hip, self._hold, self._stream = rig.hip, rig.controls.gpu_hold_fills, stream
        self._await_waiter = rig.await_waiter
        self._target = self._hip.make("hipMalloc", 4096)

    def __enter__(self):
        self._threads, self._jobs = ThreadPoolExecutor(4), []
        self._hold(1)
        self._hip.call("hipMemsetAsync", self._target, 0, 4096, self._stream)
        return self

    def __exit__(self, *unused):
        self._hold(0)
        self._threads.shutdown()
        self._hip.call("hipStreamSynchronize", self._stream)
        for job in self._jobs:
            job.result()

    def _start(self, function, *arguments):
        self._jobs.append(self._threads.submit(function, *arguments))
        return self._jobs[-1]

    def holds_up(self, *call):
        job = self._start(*call)
        self._await_waiter(job)  # or a slow thread would come after the kernel, and never wait
        return not wait([job], GLANCE_SECONDS).done

    def lets_pass(self, *call):
        return bool(wait([self._start(*call)], PATIENCE_SECONDS).done)

    def check_wait(self, expected, *call):
        assert (self.holds_up if expected else self.lets_pass)(*call), call
