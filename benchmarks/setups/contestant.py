"""Runs one workload, plain or offloaded, in a process of its own."""

from statistics import median

import torch

import aimdo
from benchmarks.common import harness
from benchmarks.common.gauges import machine
from benchmarks.common.workload import Timer
from benchmarks.setups import workloads

WARM_UP_STEPS, TIMED_STEPS, PAIRED_STEPS = 4, 5, 25
PLACERS = {
    "plain": torch.nn.Module.cuda,
    "aimdo": aimdo.offload,
    "packed": lambda model: aimdo.offload(model, compress=True),
}


def _warm_up(job, placer):
    model, step = getattr(workloads, job["workload"])(job["depth"], "cuda")
    result = {"weight_bytes": sum(parameter.nbytes for parameter in model.parameters())}
    PLACERS[placer](model)
    timer = Timer(step, "cuda")
    result["start_seconds"] = timer.step()
    if job["workload"].startswith("compiled"):  # or tuning its kernels would count
        torch.cuda.reset_peak_memory_stats()
    timer.steps(WARM_UP_STEPS)
    result["activation_bytes"] = torch.cuda.max_memory_allocated() - result["weight_bytes"]
    return timer, result


def measure(job):
    """With room for two models they take turns, since then the host's mood sets the pace."""
    card = machine()
    runs = {placer: _warm_up(job, placer) for placer in job["placers"]}
    count = PAIRED_STEPS if len(runs) > 1 else TIMED_STEPS
    before = aimdo.stats()
    turns = [[timer.step() for timer, _ in runs.values()] for _ in range(count)]
    card["step_bytes"] = (aimdo.stats().uploaded_bytes - before.uploaded_bytes) / count
    card["stall_seconds"] = (aimdo.stats().stall_seconds - before.stall_seconds) / count
    for (timer, result), times in zip(runs.values(), zip(*turns, strict=True), strict=True):
        result |= card | {"seconds": median(times), "host_seconds": timer.host_seconds}
        result["digests"] = sorted(timer.digests)
    return {placer: result for placer, (_, result) in runs.items()}


if __name__ == "__main__":
    harness.serve(measure)
