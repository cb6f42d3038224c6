"""Measures one offloader on one card, in a process of its own."""

import time
import timeit

import torch

from benchmarks.common import harness, workload
from benchmarks.common.gauges import bus_bytes_per_second, machine, ram_bytes
from benchmarks.flux import peers

GIB = 1 << 30
WARM_UP_STEPS, TIMED_STEPS = 5, 9
PEER_WARM_UP_STEPS, PEER_TIMED_STEPS = 2, 5
# One step's time varies by more than the 3% that recovery is allowed.
SQUEEZES = 3
HIT_RANGE_BYTES = 3072 * 3072 * 2


def weights_bus(model):
    """The floor's rate is from one hot buffer. On some hosts, plain pages are slower."""
    large = [parameter for parameter in model.parameters() if parameter.nbytes > 64 << 20][::8]
    sources = [parameter.data.view(torch.uint8).flatten()[4096:-4096] for parameter in large]
    for host in sources:
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    return bus_bytes_per_second(sources)


def microseconds_per_call(function):
    return min(timeit.repeat(function, number=10_000, repeat=5)) * 100


def measure_plain(stepper, job):
    stepper.model.cuda()
    stepper.steps(WARM_UP_STEPS)
    torch.cuda.reset_peak_memory_stats()
    seconds = stepper.median(2 * TIMED_STEPS)
    weight_bytes = sum(parameter.nbytes for parameter in stepper.model.parameters())
    activation_bytes = torch.cuda.max_memory_allocated() - weight_bytes
    return {"seconds": seconds, "weight_bytes": weight_bytes, "activation_bytes": activation_bytes}


def measure_peer(stepper, job):
    started = time.perf_counter()
    _keep_alive = peers.PEERS[job["name"]](stepper.model, job["card"] * GIB)
    stepper.step()
    result = {"start_seconds": time.perf_counter() - started}
    stepper.steps(PEER_WARM_UP_STEPS)
    result["seconds"] = stepper.median(PEER_TIMED_STEPS)
    return result


def squeeze(stepper, aimdo):
    """Holds a 4 GiB tensor for a while, and measures the third step after it is freed."""
    usual = stepper.median(3)
    started = time.perf_counter()
    tensor = torch.ones(4 * GIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    result = {"usual_seconds": usual, "tensor_seconds": time.perf_counter() - started}
    stepper.steps(2)
    del tensor
    stepper.steps(2)
    before = aimdo.stats().uploaded_bytes
    result["third_seconds"] = stepper.step()
    result["third_bytes"] = aimdo.stats().uploaded_bytes - before
    return result


def measure_aimdo(stepper, job):
    import aimdo

    started = time.perf_counter()
    aimdo.offload(stepper.model)
    stepper.step()
    result = {"start_seconds": time.perf_counter() - started}
    first = aimdo.stats()
    result["warm_up"] = stepper.steps(WARM_UP_STEPS - 1)
    before = aimdo.stats()
    result["seconds"] = stepper.median(TIMED_STEPS)
    after = aimdo.stats()
    result |= {
        "streamed_bytes": (after.uploaded_bytes - before.uploaded_bytes) / TIMED_STEPS,
        "stall_seconds": (after.stall_seconds - before.stall_seconds) / TIMED_STEPS,
        "later_uploads": after.uploaded_bytes - first.uploaded_bytes,
        "pinned_bytes": after.pinned_host_bytes,
        "vram_bytes": after.vram_bytes,
        "resident_bytes": after.resident_bytes,
        "unused_bytes": torch.cuda.mem_get_info()[0],
        "torch_bytes": torch.cuda.memory_reserved(),
    }
    if job["card"]:
        result["squeezes"] = [squeeze(stepper, aimdo) for _ in range(SQUEEZES)]
    result["weights_bus"] = weights_bus(aimdo.restore(stepper.model))
    return result


def measure_hit(name):
    if name == "comfy-aimdo":
        return microseconds_per_call(peers.comfy_aimdo_hit(HIT_RANGE_BYTES))
    import aimdo

    vbar = aimdo.VBAR(8 * GIB)

    def hit():
        assert vbar.fault(0, HIT_RANGE_BYTES) is not None
        vbar.unpin(0, HIT_RANGE_BYTES)

    return microseconds_per_call(hit)


def measure(job):
    result = machine(keep_cache=True)
    inputs = workload.make_inputs()
    workload.warm_libraries(inputs)
    stepper = workload.Stepper(workload.build(*job["depth"]), inputs)
    ram_before = ram_bytes("VmRSS")
    own = {"plain": measure_plain, "aimdo": measure_aimdo}
    result |= own.get(job["name"], measure_peer)(stepper, job)
    result["added_ram_bytes"] = ram_bytes("VmHWM") - ram_before
    result["digests"] = sorted(stepper.digests)
    if job["name"] in ("aimdo", "comfy-aimdo"):
        result["hit_microseconds"] = measure_hit(job["name"])
    return result


if __name__ == "__main__":
    harness.serve(measure)
