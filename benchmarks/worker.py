"""Measures one run, in a process of its own."""

import gc
import importlib
import os
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch

import aimdo
from aimdo_core.device.sizing import largest_ordinary
from aimdo_core.engine.packing_trials import SAVED_SHARE
from benchmarks import gauges, offloaders, page_locking
from benchmarks.gauges import GB, Timer
from benchmarks.offloaders import is_deciding
from benchmarks.processes import note, serve
from benchmarks.runs import Run

PAIRED_STEPS = 25
# Enough for aimdo to learn the order of layers, lay them out, and run on what it laid out.
CHECK_WARM_UP_STEPS, CHECK_TIMED_STEPS = 3, 2


def _timer(work, model, job):
    with torch.no_grad():
        work.set_up(model)
    return Timer(torch.no_grad()(partial(work.step, model)), job.device)


def _plain_beside(function, job, warm_up):
    """Where the host sets the pace, it drifts by more than aimdo costs, so the two take turns."""
    work = function(SimpleNamespace(**vars(job) | {"run": job.run.plain}))
    timer = _timer(work, work.model.to(job.device), job)
    timer.steps(warm_up)
    return timer


def _first_step(work, timer, job):
    """Returns its figures. Sampling here leaves the later steps undisturbed."""
    if not (work.spills and job.run.is_ours):
        timer.step()
        return {"first_step_seconds": timer.whole_seconds}
    with gauges.sampling(lambda: aimdo.stats().spilled_bytes) as spilled:
        timer.step()
    seconds, spilled_gb = timer.whole_seconds, max(spilled) / GB
    note(f"  {job.run}: the first step took {seconds:.2f} s, and spilled {spilled_gb:.1f} GB")
    return {"first_step_seconds": seconds, "spilled_gb": spilled_gb}


def _settle(work, timer, job):
    """A step's time is a long job's, which has been packed if that pays."""
    deadline, times = time.perf_counter() + work.settling_seconds, []
    while job.timed and not work.spills and time.perf_counter() < deadline and is_deciding():
        timer.step()
        times.append(timer.whole_seconds)
    if not times:
        return {}
    figures = {"settling_passes": len(times) * work.passes, "settling_seconds": sum(times)}
    return figures | {"slowest_settling_seconds": max(times)}


def _packing_saves(model):
    """Whether or not a run packs them. An embedding table and a head never are."""
    modules = getattr(model, "components", {"": model}).values()
    weights = [
        w for each in modules if isinstance(each, torch.nn.Module) for w in each.parameters()
    ]
    sizes = [each.nbytes for each in weights if each.dtype == torch.bfloat16]
    most = largest_ordinary(sizes)
    return SAVED_SHARE * sum(size for size in sizes if size <= most) / GB


def _time_steps(function, job):
    """A job's figures. Times and bytes are for one pass, which is a token when decoding."""
    figures, work = gauges.machine(job.device), function(job)
    warm_up, steps = work.warm_up_steps, work.timed_steps
    if not job.timed:
        warm_up, steps = min(warm_up, CHECK_WARM_UP_STEPS), min(steps, CHECK_TIMED_STEPS)
    if job.first_step and job.run.offloader != "plain":
        warm_up, steps = 0, 1
    place, beside = offloaders.prepare(job), []
    if work.host_bound and job.run.is_ours and job.run.card_gib and job.timed:
        beside = [_plain_beside(function, job, warm_up)]  # for which the card has been enlarged
        torch.cuda.empty_cache()
        figures["free_gb"] -= gauges.vram_bytes(job.device) / GB
    gc.collect()  # or the imports' garbage may be collected on our time
    ram, started = gauges.Ram(), time.perf_counter()
    model = place(work)
    figures["place_seconds"], placed_ram = time.perf_counter() - started, ram.private_bytes()
    gauges.reset_peak_vram(job.device)
    placed_vram = gauges.vram_bytes(job.device)
    timer = _timer(work, model, job)
    if warm_up:
        figures |= _first_step(work, timer, job)
    figures["start_seconds"], first = time.perf_counter() - started, aimdo.stats()
    if later := timer.steps(warm_up - 1):
        figures["second_step_seconds"] = later[0]
        figures["four_steps_seconds"] = figures["start_seconds"] + sum(later[:3])
    if warm_up:
        figures |= _settle(work, timer, job)
    added_ram, timers = None, [timer, *beside]
    if work.host_bound and job.run.is_ours and not job.run.card_gib:
        added_ram, steps = ram.peak_bytes(), steps if job.check else PAIRED_STEPS
        timers.append(_plain_beside(function, job, warm_up))
    if len(timers) > 1:  # this thread alone, since a shared host's cores differ in speed
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    before = aimdo.stats()
    turns = [[each.step() for each in timers] for _ in range(steps)]
    after, passes, added_ram = aimdo.stats(), steps * work.passes, added_ram or ram.peak_bytes()
    for name, times in zip(("seconds", "plain_seconds"), zip(*turns, strict=True), strict=False):
        figures[name] = median(times) / work.passes
    if len(timers) > 1:
        figures["turn_ratios"] = [round(ours / plain, 2) for ours, plain in turns]
    figures |= {
        "host_seconds": timer.host_seconds / work.passes,
        "peak_vram_gb": gauges.peak_vram_bytes(job.device) / GB,
        "added_ram_gb": added_ram / GB,
        "private_ram_gb": ram.private_bytes() / GB,
    }
    figures |= work.figures
    if job.run.offloader == "plain":
        figures["activations_gb"] = figures["peak_vram_gb"] - placed_vram / GB
        figures["packing_saves_gb"] = _packing_saves(model)
        figures["beside_gb"] = placed_vram / GB * work.host_bound
    if after.weight_bytes:
        figures |= {
            "weights_gb": after.weight_bytes / GB,
            "resident_gb": after.resident_bytes / GB,
            "saved_gb": after.saved_bytes / GB,
            "vram_gb": after.vram_bytes / GB,
            "streamed_gb": (after.uploaded_bytes - before.uploaded_bytes) / passes / GB,
            "stall_seconds": (after.stall_seconds - before.stall_seconds) / passes,
            "later_uploads_gb": (after.uploaded_bytes - first.uploaded_bytes) / GB,
            "pinned_mib": after.pinned_host_bytes / 2**20,
            "added_ram_share": added_ram / after.weight_bytes,
            "placed_ram_share": placed_ram / after.weight_bytes,
            "verdict": after.verdict,
        }
        figures |= work.more_figures(model, timer, figures)
    if job.run.offloader in page_locking.DRIVERS and not job.simulated:
        figures |= page_locking.pin_batches()
    return figures | {"digests": sorted(timer.digests)}


class Worker:
    def __init__(self, name):
        self.run = Run.parse(name)

    def load(self):
        """Workers do this side by side, so it must not touch the GPU."""
        package = "workloads" if self.run.plain else "probes"
        module = importlib.import_module(f"benchmarks.{package}.{self.run.family}")
        self.function = getattr(module, self.run.workload.partition(".")[2])

    def measure(self, settings):
        job = SimpleNamespace(**settings | {"folder": Path(settings["folder"])}, run=self.run)
        job.device = "cpu" if job.simulated else "cuda"
        if self.run.times_itself:
            # In this order, since a context of ours would take room from a program that it starts.
            figures = self.function(job)
            return gauges.machine(job.device) | figures
        return _time_steps(self.function, job)


if __name__ == "__main__":
    serve(Worker(sys.argv[1]))
