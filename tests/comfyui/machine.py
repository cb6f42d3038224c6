"""What ComfyUI's torch does to a device, on the simulator, on a fake driver and on a GPU."""

import ctypes
import re
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
from comfy_aimdo import control, model_vbar
from comfy_aimdo.torch import get_tensor_from_raw_ptr

MIB = 1 << 20
PAGE = 32 * MIB
ORDERED, PER_THREAD = 1, 2


class Refused(Exception):
    """An allocation's error code, and the address that it was left with."""


def fill(vbar, pages=None):
    """Faults and unpins each page, and returns their signatures."""
    signatures = []
    for index in range(vbar.get_nr_pages()) if pages is None else pages:
        signatures.append(vbar.fault(vbar.base_addr + index * PAGE, 1))
        if signatures[-1]:
            vbar.unpin(vbar.base_addr + index * PAGE, 1)
    return signatures


class Machine:
    def __init__(self, card):
        self.card, self.index = card, card.context.ordinal
        self.total_bytes = card.context.total_bytes
        self.device = torch.device("cuda", self.index)
        self.live = {}

    def vbar(self, pages, callback=None):
        return model_vbar.ModelVBAR(int(pages * PAGE), self.index, pageout_callback=callback)

    def leave_pages(self, count):
        """By the counted limit, which is exact whatever else uses the card."""
        used = control.get_total_vram_usage()
        control.set_simple_vram_headroom(self.total_bytes - used - int(count * PAGE))

    def tensor(self, address, size):
        return get_tensor_from_raw_ptr(address, size, self.device)

    def read(self, address, size):
        self.card.context.wait()
        values = self.tensor(address, size).cpu()
        return ctypes.string_at(values.data_ptr(), size)

    def stream(self, handle=0):
        return SimpleNamespace(device=self.device, cuda_stream=handle)

    def allocate(self, size, ordered=0, stream=0):
        address = c_uint64(1)
        code = self._allocate(byref(address), c_uint64(size), c_int(ordered), c_void_p(stream))
        if code:
            raise Refused(code, address.value)
        self.live[address.value] = (ordered, stream)
        return address.value

    def free(self, address, stream=None):
        ordered, own_stream = self.live.pop(address)
        stream = own_stream if stream is None else stream
        assert self._free(c_uint64(address), c_int(ordered), c_void_p(stream)) == 0

    @contextmanager
    def allocation(self, size, ordered=0):
        address = self.allocate(size, ordered)
        yield address
        self.free(address)

    def reset(self):
        for address in list(self.live):
            self.free(address)


class SimMachine(Machine):
    def __init__(self, card):
        super().__init__(card)
        self.controls = card.controls
        if hasattr(card.runtime, "torch"):
            card.use_allocator("async")  # so that emptying the cache reaches the pool
            self._allocate, self._free = (
                card.runtime.torch.torch_allocate,
                card.runtime.torch.torch_free,
            )
        else:
            self._allocate, self._free = (
                self.controls.aimdo_sim_malloc,
                self.controls.aimdo_sim_free_address,
            )

    def slow_stream(self):
        stream = self.controls.aimdo_sim_create_stream()
        self.controls.aimdo_sim_delay_stream(stream, 20_000_000)
        return stream

    def read_later(self, address, size, stream):
        """Queues a kernel that reads, and returns a function for what it saw."""
        seen = ctypes.create_string_buffer(size)
        assert self.controls.aimdo_sim_download(seen, address, size, stream) == 0
        return lambda: self.controls.aimdo_sim_wait_for_stream(stream) or seen.raw

    def lock(self, address, size):
        """As ComfyUI does, past the package."""
        return self.card.library.aimdo_host_lock(self.card.context.handle, address, size) == 0

    def unlock(self, address):
        return self.card.library.aimdo_host_unlock(self.card.context.handle, address) == 0

    @contextmanager
    def capture(self):
        self.card.runtime.set_capturing(True)
        try:
            yield getattr(self.card.runtime, "_capture_stream", 0)
        finally:
            self.card.runtime.set_capturing(False)

    def reset(self):
        super().reset()
        self.card.loose_locks = self.card.info().loose_locks


class CudaMachine(Machine):
    def __init__(self, card):
        super().__init__(card)
        maps = Path("/proc/self/maps").read_text()
        self.runtime = ctypes.CDLL(re.search(r"/\S*/libcudart\.so\S*", maps)[0])
        self.streams = {}
        # Before attaching, so that small tensors come from a segment that is not counted.
        self.counter = torch.zeros(1, device=self.device)

    def _call(self, name, *arguments):
        code = getattr(self.runtime, name)(*arguments)
        self.runtime.cudaGetLastError()
        return code

    def _allocate(self, address, size, ordered, stream):
        names = ("cudaMalloc", "cudaMallocAsync", "cudaMallocAsync_ptsz")
        return self._call(names[ordered.value], address, size, stream)

    def _free(self, address, ordered, stream):
        return self._call(
            ("cudaFree", "cudaFreeAsync", "cudaFreeAsync_ptsz")[ordered.value], address, stream
        )

    def slow_stream(self):
        stream = torch.cuda.Stream()
        self.streams[stream.cuda_stream] = stream
        return stream.cuda_stream

    def read_later(self, address, size, stream):
        seen = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        with torch.cuda.stream(self.streams[stream]):
            torch.cuda._sleep(100_000_000)
            seen.copy_(self.tensor(address, size), non_blocking=True)
        return lambda: self.streams[stream].synchronize() or seen.numpy().tobytes()

    def lock(self, address, size):
        return self._call("cudaHostRegister", c_void_p(address), c_uint64(size), 1) == 0

    def unlock(self, address):
        return self._call("cudaHostUnregister", c_void_p(address)) == 0

    @contextmanager
    def capture(self):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            self.counter += 1
            yield torch.cuda.current_stream().cuda_stream

    def reset(self):
        super().reset()
        torch.cuda.synchronize()
        pool = c_void_p()
        self._call("cudaDeviceGetMemPool", byref(pool), self.index)
        self._call("cudaMemPoolTrimTo", pool, c_uint64(0))
