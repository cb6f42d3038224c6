"""Measures one of the packing benchmark's jobs, in a process of its own."""

import os
import statistics
import time
from pathlib import Path

import torch

import aimdo
from aimdo_core.device.registry import open_device
from aimdo_core.packing import format, widening
from benchmarks.common import harness, llama, workload
from benchmarks.common.gauges import machine, ram_bytes

WARM_UP_STEPS, TIMED_STEPS = 5, 9


def widener():
    return widening.widener_for(open_device(aimdo.backend(), None))


def gpu_seconds(action, repeats=20):
    action()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)  # so that all is queued before any of it starts
    start.record()
    for _ in range(repeats):
        action()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def widening_rate(count):
    """Bytes read and written a second, over enough weights that no cache holds them."""
    raw = (torch.randn(count, device="cuda") * 0.02).bfloat16().view(torch.uint8)
    packed = widening.Packed(*format.pack(raw, len(raw), 1 << 15), widener())
    pairs = [(packed.data.clone(), torch.empty_like(raw)) for _ in range((1 << 30) // len(raw))]
    seconds = gpu_seconds(
        lambda: [packed.widen(a.data_ptr(), b.data_ptr(), 0) for a, b in pairs], 3
    )
    assert torch.equal(pairs[-1][1], raw)
    return len(pairs) * (len(raw) + len(packed.data)) / seconds


def measure_kernel():
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device="cuda")
    rates = {f"{rows} x 3072": widening_rate(rows * 3072) for rows in (3072, 9216, 15360)}
    return {"copy": 2 * len(source) / gpu_seconds(lambda: target.copy_(source)), "rates": rates}


def offload(model, name):
    if name.endswith("virtual memory"):
        os.environ["AIMDO_VIRTUAL_MEMORY"] = "0"
    elif name.endswith("hooks"):
        aimdo.backend()._library.aimdo_hooks_install = lambda: 0
    elif name.endswith("locking"):
        aimdo.configure(pinned_limit=0)
    started = time.perf_counter()
    if name.endswith("packed"):
        widener()
    compiled = time.perf_counter()
    before = ram_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    aimdo.offload(model, compress=name.endswith("packed"))
    return {
        "compile_seconds": compiled - started,
        "offload_seconds": time.perf_counter() - compiled,
        "ram_before": before,
    }


def figures(before, count):
    after = aimdo.stats()
    return {
        "streamed_bytes": (after.uploaded_bytes - before.uploaded_bytes) / count,
        "resident_bytes": after.resident_bytes,
        "weight_bytes": after.weight_bytes,
        "saved_bytes": after.saved_bytes,
        "verdict": str(after).splitlines()[-1],
        "torch_bytes": torch.cuda.memory_reserved(),
        "peak_ram": ram_bytes("VmHWM"),
    }


def measure_flux(name, model):
    inputs = workload.make_inputs()
    workload.warm_libraries(inputs)
    stepper = workload.Stepper(model, inputs)
    result = {} if name.endswith("plain") else offload(model, name)
    if name.endswith("plain"):
        model.cuda()
    stepper.steps(2 if name.endswith("locking") else WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    before, steps = aimdo.stats(), stepper.steps(3 if name.endswith("locking") else TIMED_STEPS)
    result |= {
        "seconds": statistics.median(steps),
        "steps": steps,
        "digests": sorted(stepper.digests),
    }
    return result | figures(before, len(steps)) | {"peak_bytes": torch.cuda.max_memory_allocated()}


def measure_llama(name):
    model = llama.build()
    result = offload(model, name)
    llama.decode(model)
    before, (seconds, digest) = aimdo.stats(), llama.decode(model)
    return result | {"seconds": seconds, "digests": [digest]} | figures(before, llama.NEW_TOKENS)


@torch.no_grad()
def measure(job):
    name, result = job["name"], machine()
    if name == "kernel":
        return result | measure_kernel()
    return result | (
        measure_flux(name, workload.build()) if "flux" in name else measure_llama(name)
    )


if __name__ == "__main__":
    harness.serve(measure)
