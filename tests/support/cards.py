"""One way to put pressure on the simulator, on a fake driver and on a GPU."""

import ctypes
import os
from contextlib import contextmanager, nullcontext

import torch

import aimdo
from aimdo_core.device.registry import open_device
from aimdo_sim._controls import describe
from fake_driver.allocators import ALLOCATORS
from support import SIM_COUNTS_TENSORS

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
        assert figures.ram_bytes == 0
        assert self.context.transfers().lease_count == 0
        self.audit()


class SimCard(Card):
    # Sizes in pressure tests are multiples of this.
    unit = large_unit = MIB
    pools_addresses = False
    # Whether a test may leave too little room for tensors. The simulator must count them for that.
    can_be_crowded = SIM_COUNTS_TENSORS

    def __init__(self, context):
        super().__init__(context)
        self.runtime = context.runtime
        self.controls = self.runtime.controls
        self.taken = 0
        self.violations, self.loose_locks = self.info().violations, self.info().loose_locks

    def info(self):
        return describe(self.controls)

    def free_bytes(self):
        return self.info().capacity_bytes - self.info().used_bytes

    def take(self, size):
        assert self.controls.aimdo_sim_allocate_unseen(size) == 0
        self.taken += size

    def give_back(self):
        self.controls.aimdo_sim_free(self.taken)
        self.taken = 0

    @contextmanager
    def tensor(self, size):
        self.runtime.allocate(size)
        try:
            yield
        finally:
            self.runtime.free(size)

    @contextmanager
    def counting_tensors(self):
        """Outside a model's calls too, as a GPU does."""
        self.controls.aimdo_sim_count_this_thread(True)
        try:
            yield
        finally:
            self.controls.aimdo_sim_count_this_thread(False)

    def fail(self, call="", after=0, times=1, code=999):
        self.controls.aimdo_sim_fail(call.encode(), after, times, code)

    def limit_locks(self, size):
        self.controls.aimdo_sim_limit_locks(size)

    def delay_uploads(self, seconds):
        stream = self.context.transfers().copy_stream
        self.controls.aimdo_sim_delay_stream(stream, int(seconds * 1e9))

    def delay_refusals(self, seconds):
        self.controls.aimdo_sim_delay_refusals(int(seconds * 1e9))

    def reset(self):
        self.fail(times=0)
        self.limit_locks(0)
        self.delay_refusals(0)
        self.delay_uploads(0)
        self.give_back()
        self.runtime.empty_cache()

    def check_clean(self):
        super().check_clean()
        info = self.info()
        assert (info.violations, info.loose_locks) == (self.violations, self.loose_locks)
        assert (info.used_bytes, info.locked_host_bytes) == (0, 0)
        assert info.reservations == 0 or self.pools_addresses


class FakeDriverCard(SimCard):
    can_be_crowded = False

    def __init__(self, context):
        super().__init__(context)
        self.pools_addresses = (self.runtime.vendor, os.name) == ("rocm", "nt")

    def use_allocator(self, name):
        """torch's mode is fixed before aimdo starts. Here it changes, so the hooks are renewed."""
        self.runtime.allocator = ALLOCATORS[name](self.runtime)
        self.context._install_hooks()

    def check_clean(self):
        super().check_clean()
        assert self.controls.fake_thread_is_untouched()


class GpuCard(Card):
    # Large enough that libraries' workspaces and the allocators' rounding do not matter.
    unit = 16 * MIB
    # Nor a pool's chunks and the pages of tensors.
    large_unit = 4 * unit
    counting_tensors = nullcontext
    can_be_crowded = not os.getenv("PYTEST_XDIST_WORKER")

    def __init__(self, context):
        super().__init__(context)
        driver = ctypes.CDLL(os.fsdecode(context.traits().runtime_path))
        names = ("hipMalloc", "hipFree") if torch.version.hip else ("cuMemAlloc_v2", "cuMemFree_v2")
        self.driver_allocate, self.driver_free = (getattr(driver, name) for name in names)
        self.trim_graphs = getattr(
            driver, ("hip" if torch.version.hip else "cu") + "DeviceGraphMemTrim"
        )
        self.taken = []

    def free_bytes(self):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return self.context.free_bytes()

    def take(self, size):
        address = ctypes.c_uint64()
        assert self.driver_allocate(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        self.taken.append(address)

    def give_back(self):
        while self.taken:
            assert self.driver_free(self.taken.pop()) == 0

    @contextmanager
    def tensor(self, size):
        held = torch.zeros(size, dtype=torch.uint8, device=self.device)
        yield
        del held

    def reset(self):
        self.give_back()
        self.free_bytes()
        # The driver keeps what graphs took, and the next test's would need no room.
        assert self.trim_graphs(self.device.index) == 0


def open_card():
    vendors_card = FakeDriverCard if os.getenv("FAKE_DRIVER") else GpuCard
    kind = SimCard if aimdo.backend().name == "sim" else vendors_card
    return kind(open_device(aimdo.backend(), None))
