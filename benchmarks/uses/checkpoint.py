"""The FLUX-size transformer from a checkpoint in the page cache, on a 16 GiB card."""

import gc
import os
import time
from contextlib import nullcontext
from pathlib import Path

from safetensors.torch import save_file

import aimdo
from benchmarks.common import harness, workload
from benchmarks.common.gauges import machine, ram_bytes

JOBS = {"ram": 16, "file": 16, "threads": 16, "no-lease": 16}
WARM_UP_STEPS, TIMED_STEPS = 4, 9


def measure(job):
    path = Path(job["result_path"]).with_name("flux.safetensors")
    result, inputs = machine(), workload.make_inputs()
    workload.warm_libraries(inputs)
    model = workload.build() if job["name"] == "ram" else workload.build_empty()
    if job["name"] == "threads":  # as where files cannot be page-locked
        aimdo.configure(pinned_limit="64MiB")

    stepper, private = workload.Stepper(model, inputs), ram_bytes("RssAnon")
    gc.collect()  # or the imports' garbage may be collected on our time
    started = time.perf_counter()
    # A file that is open for writing is granted no lease, as on most network file systems.
    with path.open("r+b") if job["name"] == "no-lease" else nullcontext():
        aimdo.offload(model, checkpoint=None if job["name"] == "ram" else path)
    result["offload_seconds"] = time.perf_counter() - started
    stepper.step()
    result["start_seconds"] = time.perf_counter() - started
    result["warm_up"] = stepper.steps(WARM_UP_STEPS)
    result["seconds"] = stepper.median(TIMED_STEPS)
    result["private_bytes"] = ram_bytes("RssAnon") - private
    result["pinned_bytes"] = aimdo.stats().pinned_host_bytes
    if job["name"] == "ram":
        save_file(aimdo.restore(model).state_dict(), path)
        os.sync()
    return result | {"digests": sorted(stepper.digests)}


def report(results):
    for name, result in results.items():
        print(
            f"  {name:8} first step at {result['start_seconds']:.2f} s, second "
            f"{result['warm_up'][0]:.2f} s, steady {result['seconds']:.3f} s; "
            f"{result['private_bytes'] / 1e9:.2f} GB more private RAM, "
            f"{result['pinned_bytes'] / 1e9:.1f} GB page-locked, bus {result['bus'] / 1e9:.1f} GB/s"
        )
    file, ram = results["file"], results["ram"]
    yield "unlike outputs", len({d for each in results.values() for d in each["digests"]}) - 1, 0
    yield "seconds to the end of the first step", file["start_seconds"], 1.5
    yield "GB of private RAM", file["private_bytes"] / 1e9, 1
    yield "step / step from RAM", file["seconds"] / ram["seconds"], 1.03


if __name__ == "__main__":
    harness.serve(measure)
