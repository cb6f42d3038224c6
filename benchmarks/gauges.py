"""What every benchmark measures in the same way."""

import hashlib
import statistics
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

GB = 1e9
SAMPLE_SECONDS = 0.2  # rare enough to cost nothing in a step that takes seconds


def ram_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


class Ram:
    """What the process has gained since this was made."""

    def __init__(self):
        with suppress(OSError):  # some sandboxes have no such file
            Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        self.size, self.private = ram_bytes("VmRSS"), ram_bytes("RssAnon")

    def peak_bytes(self):
        return ram_bytes("VmHWM") - self.size

    def private_bytes(self):
        return ram_bytes("RssAnon") - self.private


def reset_peak_vram(device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_vram_bytes(device):
    return torch.cuda.max_memory_allocated() if device == "cuda" else 0


def vram_bytes(device):
    return torch.cuda.memory_allocated() if device == "cuda" else 0


@contextmanager
def sampling(read):
    """Yields a list that fills with its values, for what is gone once a step has ended."""
    values, done = [read()], threading.Event()

    def sample():
        while not done.wait(SAMPLE_SECONDS):
            values.append(read())

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield values
    finally:
        done.set()
        thread.join()


def bus_gb_per_second(sources):
    target = torch.empty(max(host.nbytes for host in sources), dtype=torch.uint8, device="cuda")
    rates = []
    for _ in range(5):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for host in sources:
            target[: host.nbytes].copy_(host, non_blocking=True)
        torch.cuda.synchronize()
        rates.append(sum(host.nbytes for host in sources) / (time.perf_counter() - started))
    return statistics.median(rates) / GB


def machine(device):
    """Before a model is built, what is free is the card, less the context."""
    if device == "cpu":
        return {"gpu": "simulator"}
    figures = {"gpu": torch.cuda.get_device_name(), "free_gb": torch.cuda.mem_get_info()[0] / GB}
    pinned = torch.ones(1 << 28, dtype=torch.uint8).pin_memory()
    figures["bus_gb_per_second"] = bus_gb_per_second([pinned] * 4)
    del pinned
    torch._C._host_emptyCache()  # or it would count against a limit on page-locking
    torch.cuda.empty_cache()  # or the test's buffer would change how torch's cache fragments
    return figures


def digest(tensor):
    tensor = tensor.cpu().contiguous()
    assert tensor.isfinite().all()
    return hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()


class Timer:
    """Times calls of `run`, and remembers every distinct output. A call that has timed itself
    returns its seconds after its output."""

    def __init__(self, run, device):
        self.run, self.digests = run, set()
        self.synchronize = torch.get_device_module(device).synchronize

    def step(self):
        self.synchronize()
        started = time.perf_counter()
        output = self.run()
        self.host_seconds = time.perf_counter() - started
        # The whole device, so that a prefetch for the next step is not had for free.
        self.synchronize()
        seconds = self.whole_seconds = time.perf_counter() - started
        if isinstance(output, tuple):
            output, seconds = output
        self.digests.add(digest(output))
        return seconds

    def steps(self, count):
        return [self.step() for _ in range(count)]
