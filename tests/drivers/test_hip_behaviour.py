"""What HIP itself does, with no plugin involved. tests/real_hip runs the same on AMD's runtime, so
the fake cannot drift from it."""

import ctypes
import mmap
from ctypes import byref, c_uint64

from .hip_calls import BLOCKING, PORTABLE, LongKernel
from .hip_tensors import AsyncTensor, ExpandableTensor, NativeTensor
from .rig import MIB, PAGE
from .scenario import scenario

INVALID_VALUE, NOT_READY = 1, 600
REFUSED_IN_CAPTURE, INVALIDATED, IMPLICIT_CAPTURE = 900, 901, 906
STATUS_NONE, STATUS_INVALIDATED = 0, 2

# The versions that have been run.
MACHINES = {
    "vendor": "rocm",
    "system": "linux",
    "options": [{"version": each, "lossy_ns": 0} for each in (60342134, 70253211)],
}


def host_pages(size=PAGE):
    return (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size))


def registered_pages(hip):
    host = host_pages()
    hip.call("hipHostRegister", host, len(host), PORTABLE)
    return host


def check_wait(kernel, expected, *call):
    with kernel:
        kernel.check_wait(expected, *call)


def check_only_these_wait(rig, stream, names):
    hip, kernel = rig.hip, LongKernel(rig, stream)
    address, handle, host = hip.reserve(PAGE), hip.create_page(PAGE), host_pages()
    calls = {
        "hipMemMap": (address, PAGE, 0, handle, 0),
        "hipMemSetAccess": (address, PAGE, hip.access, 1),
        "hipMemUnmap": (address, PAGE),
        "hipMemRelease": (handle,),
        "hipHostRegister": (host, PAGE, PORTABLE),
        "hipHostUnregister": (host,),
        "hipHostMalloc": (byref(locked := c_uint64()), PAGE, 0),
        "hipHostFree": (locked,),
        "hipMalloc": (byref(allocated := c_uint64()), PAGE),
        "hipFree": (allocated,),
    }
    for name, arguments in calls.items():
        check_wait(kernel, name in names, hip.call, name, *arguments)


@scenario(**MACHINES)
def test_which_calls_wait_for_queued_work(rig):
    for_any = {"hipHostUnregister", "hipHostFree", "hipFree"}
    for_default = {"hipMemMap", "hipMemUnmap"}
    if rig.hip.release >= (7, 14):
        for_any, for_default = for_any | {"hipMemUnmap"}, set()
    check_only_these_wait(rig, None, for_any | for_default)
    check_only_these_wait(rig, rig.hip.create_stream(), for_any)

    address, host, kernel = rig.hip.reserve(PAGE), host_pages(), LongKernel(rig)
    rig.hip.map_page(address, PAGE)
    for size, waits in [(100, rig.hip.release < (7, 0)), (PAGE, True)]:
        check_wait(kernel, waits, rig.hip.call, "hipMemcpyHtoDAsync", address, host, size, None)


@scenario(**MACHINES, DEBUG_HIP_MEM_POOL_VMHEAP="1")
def test_which_frees_give_nothing_back(rig):
    leaks = (7, 2) <= rig.hip.release < (7, 13)
    for kind in (NativeTensor, AsyncTensor, ExpandableTensor):
        tensor, taken = kind(rig.runtime.torch, 64 * MIB), rig.used_bytes
        tensor.free()
        freed = taken - rig.used_bytes
        assert freed == 0 if leaks and kind is not NativeTensor else freed >= 64 * MIB, kind


def status_of(hip, stream):
    """Returns the code too."""
    return hip.code_of("hipStreamIsCapturing", stream, byref(status := c_uint64())), status.value


def capture(rig, stream, action):
    """Returns the action's result, and the code with which the capture ends."""
    rig.hip.call("hipStreamBeginCapture", stream, 0)
    return action(), rig.hip.code_of("hipStreamEndCapture", stream, byref(c_uint64()))


@scenario(**MACHINES)
def test_what_ends_a_capture(rig):
    hip, host, locked = rig.hip, host_pages(), c_uint64()

    def lock_and_unlock():
        with hip.relaxed():
            hip.call("hipHostRegister", host, PAGE, PORTABLE)
            hip.call("hipHostUnregister", host)
            hip.call("hipHostMalloc", byref(locked), PAGE, 0)
            hip.call("hipHostFree", locked)

    def lock_strictly():
        return hip.code_of("hipHostRegister", host, PAGE, PORTABLE)

    def synchronize():
        with hip.relaxed():
            return hip.code_of("hipDeviceSynchronize")

    def ask_default_stream():
        return status_of(hip, None)

    stream = hip.create_stream()
    assert capture(rig, stream, lock_and_unlock) == (None, 0)
    assert capture(rig, stream, ask_default_stream) == ((0, STATUS_NONE), 0)
    assert capture(rig, hip.create_stream(BLOCKING), ask_default_stream)[0][0] == IMPLICIT_CAPTURE
    for action in (lock_strictly, synchronize):
        stream = hip.create_stream()
        assert capture(rig, stream, action) == (REFUSED_IN_CAPTURE, INVALIDATED)
        assert status_of(hip, stream) == (0, STATUS_INVALIDATED)


@scenario(**MACHINES)
def test_which_mistakes_go_unreported(rig):
    hip = rig.hip
    address, host = hip.reserve(PAGE), registered_pages(hip)
    hip.map_page(address, PAGE)
    hip.write(address, b"first")
    with rig.misuse():
        hip.map_page(address, PAGE)
    assert hip.read(address, 5) == b"first"
    with rig.misuse():
        hip.call("hipHostRegister", host, PAGE, PORTABLE)


@scenario(**MACHINES)
def test_which_errors_stay_with_the_thread(rig):
    library, is_hip_6 = rig.hip.library, rig.hip.release < (7, 0)
    with LongKernel(rig):
        library.hipSetDevice(rig.hip.ordinal)
        assert library.hipStreamQuery(None) == NOT_READY
        assert library.hipGetLastError() == (NOT_READY if is_hip_6 else 0)
    assert library.hipHostGetDevicePointer(byref(c_uint64()), host_pages(), 0) == INVALID_VALUE
    with rig.misuse():
        assert library.hipSetDevice(0) == 0
    assert library.hipGetLastError() == (0 if is_hip_6 else INVALID_VALUE)


@scenario(**MACHINES, HSA_USE_SVM="0")
def test_registered_memory_has_another_address_without_shared_virtual_memory(rig):
    host = registered_pages(rig.hip)
    assert rig.hip.make("hipHostGetDevicePointer", host, 0) != ctypes.addressof(host)
    locked = rig.hip.make("hipHostMalloc", PAGE, 0)
    assert rig.hip.make("hipHostGetDevicePointer", locked, 0) == locked


@scenario(**MACHINES)
def test_unregistering_from_the_middle_is_fatal(rig):
    host = registered_pages(rig.hip)
    with rig.misuse():
        rig.hip.code_of("hipHostUnregister", ctypes.addressof(host) + MIB)
