"""A scenario's machine, with the methods by which `drivers.rig.Weights` uses one."""

import ctypes
from concurrent.futures import wait
from contextlib import nullcontext
from functools import partial

from drivers.hip_calls import Hip
from drivers.rig import MIB, BaseRig

from .runtime import ORDINAL

READ_BYTES = 256 * MIB


class RealRig(BaseRig):
    misuse = nullcontext

    def __init__(self):
        super().__init__()
        self.controls = ctypes.CDLL(None)  # the stand-in is preloaded
        self.controls.gpu_used_bytes.restype = ctypes.c_uint64
        self.hip = Hip(self.runtime.hip, ORDINAL)
        # Page-locked, and allocated beforehand, so that a read neither waits nor ends a capture.
        self._unread = self.hip.make("hipHostMalloc", READ_BYTES, 0)
        self._reads_end = self._unread + READ_BYTES

    @property
    def used_bytes(self):
        """By the stand-in's count, which includes what HIP takes for itself."""
        return self.controls.gpu_used_bytes()

    def check_no_misuse(self):
        """The stand-in has aborted at any other."""
        assert self.hip.library.hipGetLastError() == 0

    def create_stream(self):
        return self.hip.create_stream()

    def wait_for(self, stream):
        self.hip.call("hipStreamSynchronize", stream)

    def await_waiter(self, job):
        """HIP does not show who waits, so this allows far longer than a call takes to get there."""
        wait([job], 1)

    def queue_read(self, address, size, stream):
        seen = (ctypes.c_char * size).from_address(self._unread)
        self._unread += size
        assert self._unread <= self._reads_end, "the scenario reads more than READ_BYTES"
        self.hip.call("hipMemcpyDtoHAsync", seen, address, size, stream)
        return seen

    def copy_as_a_kernel(self, destination, source, size):
        self.controls.gpu_run_copy(*map(ctypes.c_uint64, (destination, source, size)))

    def begin_graph(self, stream):
        assert self.runtime.torch.torch_begin_capture(stream) == 0

    def end_graph(self, stream):
        graph = ctypes.c_uint64()
        assert self.runtime.torch.torch_keep_capture(stream, ctypes.byref(graph)) == 0
        executable = self.hip.make("hipGraphInstantiate", graph, None, None, 0)
        return partial(self.hip.call, "hipGraphLaunch", executable, stream)
