"""One way to put pressure on the simulator and on a GPU."""

import ctypes
from contextlib import contextmanager

import torch

import aimdo
from aimdo_core.device import open_device

MIB = 1 << 20


class Card:
    def __init__(self, context):
        self.context = context
        self.library = context.library
        self.device = context.torch_device

    def audit(self):
        self.library.check(self.library.aimdo_device_audit(self.context.handle))

    def leave_free(self, size):
        """Takes the rest of the card where no hook sees it, as another process would."""
        self.take(self.free_bytes() - size)

    def check_clean(self):
        figures = aimdo.stats()
        assert (figures.weight_bytes, figures.vram_bytes, figures.pinned_host_bytes) == (0, 0, 0)
        assert self.context.transfers().lease_count == 0
        self.audit()


class SimCard(Card):
    # Sizes in pressure tests are multiples of this.
    unit = MIB

    def __init__(self, context):
        super().__init__(context)
        self.runtime = context.runtime
        self.taken = 0
        self.violations = self.info().violations

    def info(self):
        return self.runtime.info()

    def free_bytes(self):
        return self.info().capacity_bytes - self.info().used_bytes

    def take(self, size):
        assert self.library.aimdo_sim_allocate_unseen(size) == 0
        self.taken += size

    def give_back(self):
        self.library.aimdo_sim_free(self.taken)
        self.taken = 0

    @contextmanager
    def tensor(self, size):
        self.runtime.allocate(size)
        try:
            yield
        finally:
            self.runtime.free(size)

    def fail(self, call="", after=0, times=1, code=999):
        self.library.aimdo_sim_fail(call.encode(), after, times, code)

    def delay_uploads(self, seconds):
        stream = self.context.transfers().copy_stream
        self.library.aimdo_sim_delay_stream(stream, int(seconds * 1e9))

    def reset(self):
        self.fail(times=0)
        self.delay_uploads(0)
        self.give_back()
        self.runtime.empty_cache()

    def check_clean(self):
        super().check_clean()
        info = self.info()
        assert info.violations == self.violations
        assert (info.used_bytes, info.locked_host_bytes, info.reservations) == (0, 0, 0)


class CudaCard(Card):
    # Large enough that libraries' workspaces and the allocators' rounding do not matter.
    unit = 16 * MIB

    def __init__(self, context):
        super().__init__(context)
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.taken = []

    def free_bytes(self):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def take(self, size):
        address = ctypes.c_uint64()
        assert self.driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        self.taken.append(address)

    def give_back(self):
        while self.taken:
            assert self.driver.cuMemFree_v2(self.taken.pop()) == 0

    @contextmanager
    def tensor(self, size):
        held = torch.zeros(size, dtype=torch.uint8, device=self.device)
        yield
        del held

    def reset(self):
        self.give_back()
        self.free_bytes()


def open_card():
    kind = SimCard if aimdo.backend().name == "sim" else CudaCard
    return kind(open_device(aimdo.backend(), None))
