"""Runs one workload, plain or offloaded, in a process of its own."""

import os

import torch

import aimdo
from benchmarks.common import harness
from benchmarks.common.gauges import machine
from benchmarks.common.workload import Timer
from benchmarks.setups import workloads

WARM_UP_STEPS, TIMED_STEPS = 4, 5
PLACERS = {
    "plain": torch.nn.Module.cuda,
    "aimdo": aimdo.offload,
    "packed": lambda model: aimdo.offload(model, compress=True),
}


def measure(job):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic training insists on
    result = machine()
    model, step = getattr(workloads, job["workload"])(job["depth"], "cuda")
    result["weight_bytes"] = sum(parameter.nbytes for parameter in model.parameters())
    PLACERS[job["placer"]](model)
    timer = Timer(step, "cuda")
    result["start_seconds"] = timer.steps(WARM_UP_STEPS)[0]
    torch.cuda.reset_peak_memory_stats()
    uploaded = aimdo.stats().uploaded_bytes if job["placer"] != "plain" else None
    result["seconds"] = timer.median(TIMED_STEPS)
    if uploaded is None:
        result["activation_bytes"] = torch.cuda.max_memory_allocated() - result["weight_bytes"]
    else:
        result["step_bytes"] = (aimdo.stats().uploaded_bytes - uploaded) / TIMED_STEPS
    return result | {"digests": sorted(timer.digests)}


if __name__ == "__main__":
    harness.serve(measure)
