"""Runs one workload, plain or offloaded, in a process of its own."""

import os
import statistics
import time

import torch

import aimdo
from benchmarks.common import harness
from benchmarks.common.gauges import digest, machine
from benchmarks.setups import workloads

WARM_UP_STEPS, TIMED_STEPS = 4, 5
PLACERS = {
    "plain": torch.nn.Module.cuda,
    "aimdo": aimdo.offload,
    "packed": lambda model: aimdo.offload(model, compress=True),
}


def measure(job):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic training insists on
    result, digests = machine(), set()
    model, step = getattr(workloads, job["workload"])(job["depth"], "cuda")
    result["weight_bytes"] = sum(parameter.nbytes for parameter in model.parameters())
    PLACERS[job["placer"]](model)

    def seconds():
        torch.cuda.synchronize()
        started = time.perf_counter()
        output = step()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - started
        digests.add(digest(output))
        return elapsed

    result["start_seconds"], *_ = [seconds() for _ in range(WARM_UP_STEPS)]
    torch.cuda.reset_peak_memory_stats()
    uploaded = aimdo.stats().uploaded_bytes if job["placer"] != "plain" else None
    result["seconds"] = statistics.median(seconds() for _ in range(TIMED_STEPS))
    if uploaded is None:
        result["activation_bytes"] = torch.cuda.max_memory_allocated() - result["weight_bytes"]
    else:
        result["step_bytes"] = (aimdo.stats().uploaded_bytes - uploaded) / TIMED_STEPS
    return result | {"digests": sorted(digests)}


if __name__ == "__main__":
    harness.serve(measure)
