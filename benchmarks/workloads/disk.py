"""A model that fits in neither VRAM nor RAM, so that each step reads some of it from the disk."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel

from benchmarks import control_group
from benchmarks.gauges import GB
from benchmarks.workloads import flux
from benchmarks.workloads.parts import Workload, forward, written

MIB = 1 << 20
DEPTH = (10, 18)  # of FLUX's 19 and 38 blocks
WARM_UP_STEPS, TIMED_STEPS = 3, 5
# The disk's own rate is the best of these: how many requests are queued, and their size.
QUEUES, SAMPLE_BYTES = ((16, 2 * MIB), (4, 16 * MIB)), 2048 * MIB


def _read_bytes():
    """By the kernel's count, and so with whatever else the process has had to read."""
    figures = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(figures["read_bytes"])


def _disk_gb_per_second(path, threads, request_bytes):
    offsets = range(0, min(SAMPLE_BYTES, path.stat().st_size), request_bytes)
    handle = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(first):
        buffer = mmap.mmap(-1, request_bytes)
        return sum(os.preadv(handle, [buffer], offset) for offset in offsets[first::threads])

    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        rate = sum(pool.map(read, range(threads))) / (time.perf_counter() - started)
    os.close(handle)
    return rate / GB


def flux_12gb(job):
    depth = list(map(min, job.depth, DEPTH))
    folder = written(job, "disk", lambda to: flux.build(depth, job.simulated).save_pretrained(to))
    run, totals = forward(flux.make_inputs(job.device)), []

    def load():
        totals.append(_read_bytes())
        return FluxTransformer2DModel.from_pretrained(folder, dtype=torch.bfloat16)

    def step(model):
        output = run(model)
        totals.append(_read_bytes())
        return output

    def more_figures(model, timer, figures):
        if job.check or not job.run.ram_gib:
            return {}
        read_gb = (totals[-1] - totals[WARM_UP_STEPS]) / (len(totals) - 1 - WARM_UP_STEPS) / GB
        ram_gb = control_group.room_for_files() / GB
        nowhere_gb = max(0.0, figures["weights_gb"] - figures["resident_gb"] - ram_gb)
        largest = max(folder.iterdir(), key=lambda path: path.stat().st_size)
        rate = max(_disk_gb_per_second(largest, *queue) for queue in QUEUES)
        more = {"start_read_gb": (totals[2] - totals[0]) / GB, "step_read_gb": read_gb}
        more |= {"nowhere_gb": nowhere_gb, "disk_gb_per_second": rate}
        if nowhere_gb and read_gb:
            more["read_over_nowhere"] = read_gb / nowhere_gb
            more["disks_over_steps_rate"] = rate / (read_gb / figures["seconds"])
        return more

    steps = {"warm_up_steps": WARM_UP_STEPS, "timed_steps": TIMED_STEPS}
    return Workload(None, step, load, more_figures=more_figures, **steps)
