"""Loads one format in one way, and runs it, in a process of its own."""

import gc
import time
from pathlib import Path

import torch

import aimdo
from benchmarks.common import harness, llama, workload
from benchmarks.common.gauges import machine, ram_bytes
from benchmarks.flux import peers
from benchmarks.formats import files

WARM_UP_STEPS, TIMED_STEPS = 4, 7


def _group_offload(load):
    model = load().to("cpu")
    peers.diffusers_group_offload(model, card_bytes=None)
    return model


PLACERS = {
    "plain": lambda load: load().to("cuda"),
    "aimdo": aimdo.load,
    "diffusers": _group_offload,
}


def _measure_mixture(place):
    private = ram_bytes("RssAnon")
    model = place()
    result = {"private_bytes": ram_bytes("RssAnon") - private}
    result["weight_bytes"] = sum(parameter.nbytes for parameter in model.parameters())
    return result | {"digests": [llama.decode(model, llama.COMPARED_TOKENS)[1]]}


def _measure_flux(place):
    inputs = workload.make_inputs()
    workload.warm_libraries(inputs)
    gc.collect()  # or the imports' garbage may be collected on our time
    private, started = ram_bytes("RssAnon"), time.perf_counter()
    stepper = workload.Stepper(place(), inputs)
    result = {"load_seconds": time.perf_counter() - started}
    stepper.step()
    result["start_seconds"] = time.perf_counter() - started
    result["private_bytes"] = ram_bytes("RssAnon") - private
    stepper.steps(WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    before = aimdo.stats()
    result["seconds"] = stepper.median(TIMED_STEPS)
    result["step_bytes"] = (aimdo.stats().uploaded_bytes - before.uploaded_bytes) / TIMED_STEPS
    result["stall_seconds"] = (aimdo.stats().stall_seconds - before.stall_seconds) / TIMED_STEPS
    result["host_seconds"] = stepper.host_seconds
    # What a plain model holds between steps, which counts its scales too.
    result["weight_bytes"] = torch.cuda.memory_allocated()
    result["activation_bytes"] = torch.cuda.max_memory_allocated() - result["weight_bytes"]
    return result | {"digests": sorted(stepper.digests)}


def measure(job):
    result, load = machine(), files.loader(Path(job["folder"]), job["format"])
    run = _measure_mixture if job["format"] == "mixture" else _measure_flux
    return result | run(lambda: PLACERS[job["placer"]](load))


if __name__ == "__main__":
    harness.serve(measure)
