"""A scenario's machine: the fake driver, the plugin over it, and what was logged."""

import atexit
import ctypes
import logging.handlers
import os
import re
import time
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import aimdo
from aimdo_core.backend.native import TransferPlan, WeightSpec
from aimdo_core.base import background
from aimdo_core.device.registry import open_device
from aimdo_sim._controls import describe
from support import wait_until

from .hip_calls import PATIENCE_SECONDS, Hip

MIB = 1 << 20
GIB = 1 << 30
PAGE = 2 * MIB


@contextmanager
def refusal(pattern):
    message = "nothing was raised"
    try:
        yield
    except aimdo.AimdoError as error:
        message = str(error)
    assert re.search(pattern, message), message


class BaseRig:
    """What holds for AMD's real runtime too, whose rig is in tests/real_hip."""

    def __init__(self):
        background.POLL_SECONDS = 1000  # so that only what a scenario does has an effect
        self._log = logging.handlers.BufferingHandler(100)
        logging.getLogger("aimdo").addHandler(self._log)
        self.library = aimdo.backend()._library
        self.runtime = aimdo.backend()._runtime

    @cached_property
    def device(self):
        return open_device(aimdo.backend(), None)

    def run_exit_handlers(self):
        atexit._run_exitfuncs()

    @property
    def warnings(self):
        self.device.report_fallbacks()
        return [record.getMessage() for record in self._log.buffer]

    def poll(self):
        self.library.check(self.library.aimdo_device_poll(self.device.handle))

    def fill(self, vbar):
        """Faults every page that there is room for, and returns the bytes resident."""
        vbar.prioritize()
        for offset in range(0, vbar.size, vbar.page_size):
            with vbar.pinned(offset, 1) as signature:
                if not signature:
                    break
        return vbar.resident_bytes

    def evict(self, vbar):
        self.library.check(self.library.aimdo_vbar_set_watermark(vbar._handle, 0))


class Rig(BaseRig):
    def __init__(self):
        super().__init__()
        self.controls, self.state = self.runtime.controls, self.runtime.state
        self._excused_violations = 0

    @cached_property
    def hip(self):
        return Hip(self.controls, self.runtime.ordinals()[0])

    @property
    def used_bytes(self):
        return self.info.used_bytes

    def write_lands(self, address):
        return self.controls.fake_write_lands(ctypes.c_void_p(address))

    @property
    def info(self):
        return describe(self.controls)

    def check_no_misuse(self):
        assert (self.info.violations, self.info.loose_locks) == (self._excused_violations, 0)
        assert self.controls.fake_thread_is_untouched()

    def write_kernel_file(self, path, text):
        file = Path(os.environ["FAKE_DRIVER_ROOT"] + path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def show_in_sysfs(self, vram_bytes):
        """As amdgpu does: the card's own memory, or an APU's carve-out, and how much is in use."""
        self.write_kernel_file(
            "/sys/bus/pci/devices/0000:c3:00.0/mem_info_vram_total", f"{vram_bytes}\n"
        )
        ctypes.CDLL(None).fake_attach_sysfs(ctypes.c_void_p(self.controls._handle))

    def pass_time(self, seconds):
        """From the first call on, the clock moves by nothing else. Linux only."""
        now_ns = time.monotonic_ns() + int(seconds * 1e9)
        ctypes.CDLL(None).fake_set_clock(ctypes.c_uint64(now_ns))

    def limit_open_files(self, soft, hard):
        import resource  # Windows has none

        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    def fail(self, call, times=1, code=999):
        self.controls.aimdo_sim_fail(call.encode(), 0, times, code)

    @contextmanager
    def capture(self):
        self.runtime.set_capturing(True)
        yield
        self.runtime.set_capturing(False)

    @contextmanager
    def misuse(self):
        """For a call that the real driver lets pass, and the fake must count."""
        before = self.info.violations
        yield
        assert self.info.violations > before
        self._excused_violations += self.info.violations - before

    def create_stream(self):
        return self.controls.aimdo_sim_create_stream()

    def wait_for(self, stream):
        self.controls.aimdo_sim_wait_for_stream(stream)

    def await_waiter(self, job):
        """Returns when a thread is waiting for a LongKernel, or the job is done."""
        wait_until(lambda: self.controls.fake_kernel_waiters() or job.done(), PATIENCE_SECONDS)

    def queue_read(self, address, size, stream):
        """Stands for a kernel. Returns the buffer that will have what it saw."""
        seen = ctypes.create_string_buffer(size)
        self.controls.aimdo_sim_download(seen, address, size, stream)
        return seen

    def begin_graph(self, stream):
        assert self.runtime.torch.torch_begin_capture(stream) == 0
        self.controls.aimdo_sim_begin_graph(stream)

    def end_graph(self, stream):
        """Returns a function that launches it."""
        graph = self.controls.aimdo_sim_end_graph()
        assert self.runtime.torch.torch_end_capture(stream) == 0
        return partial(self.controls.aimdo_sim_launch_graph, graph, stream)


class Weights:
    """Host buffers, leased through the transfer engine as a model's weights are."""

    def __init__(
        self, rig, count=8, hosts=None, streaming=True, file=None, vbar=None, pinned_limit=GIB
    ):
        """A `file` holds the same bytes as the hosts, end to end, and is read in their place."""
        self.rig, library = rig, rig.library
        self.hosts = hosts or [
            ctypes.create_string_buffer(os.urandom(MIB), MIB) for _ in range(count)
        ]
        self.vbar = vbar or aimdo.VBAR(len(self.hosts) * PAGE)
        if streaming:
            rig.evict(self.vbar)
        plan = TransferPlan(4 * MIB, PAGE, MIB, pinned_limit)
        library.check(library.aimdo_transfer_set_plan(rig.device.handle, ctypes.byref(plan)))
        specs = (WeightSpec * len(self.hosts))(
            *((ctypes.addressof(host), len(host), i * PAGE) for i, host in enumerate(self.hosts))
        )
        for index, spec in enumerate(specs if file else ()):
            spec.file, spec.source = file.handle, index * MIB
        self.table = library.create("weights_create", self.vbar._handle, specs, len(specs))

    def queue_reads(self, stream, indices=None):
        """Leases each weight for a read on that stream. Returns the buffers that they go to."""
        library, seen = self.rig.library, []
        for index in indices or range(len(self.hosts)):
            weight = library.aimdo_weights_at(self.table, index)
            address = library.aimdo_weight_acquire(weight, stream)
            library.check(address)
            assert address > 0
            seen.append(self.rig.queue_read(address, len(self.hosts[index]), stream))
            library.check(library.aimdo_weight_release(weight, address, stream))
        return seen

    def match(self, seen, stream):
        """Whether whole passes have read the right bytes, once they are over."""
        self.rig.library.check(self.rig.library.aimdo_transfer_drain(self.rig.device.handle))
        self.rig.wait_for(stream)
        passes = len(seen) // len(self.hosts)
        return [each.raw for each in seen] == [each.raw for each in self.hosts] * passes

    def arrive_intact(self, passes=1, stream=None):
        seen = self.queue_reads(stream, list(range(len(self.hosts))) * passes)
        return self.match(seen, stream)

    def arrive_intact_in_a_graph(self, between_launches=lambda: None):
        """Captures the reads, as torch would, and launches them twice."""
        rig, library, stream = self.rig, self.rig.library, self.rig.create_stream()
        graph = library.create("graph_create", rig.device.handle)
        library.check(library.aimdo_graph_begin_recording(graph))
        rig.begin_graph(stream)
        seen = self.queue_reads(stream)
        launch = rig.end_graph(stream)
        library.aimdo_graph_end_recording(graph)

        def replay():
            for buffer in seen:
                ctypes.memset(buffer, 0, len(buffer))
            library.check(library.aimdo_graph_begin_launch(graph, stream))
            launch()
            library.check(library.aimdo_graph_end_launch(graph, stream))
            return self.match(seen, stream)

        intact = replay()
        between_launches()
        intact &= replay()
        library.check(library.aimdo_graph_destroy(graph))
        return intact

    @property
    def locked_bytes(self):
        return self.rig.device.transfers(self.table).pinned_host_bytes
