"""What every benchmark measures in the same way."""

import hashlib
import statistics
import time
from pathlib import Path

import torch


def ram_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def bus_bytes_per_second(sources):
    target = torch.empty(max(host.nbytes for host in sources), dtype=torch.uint8, device="cuda")
    rates = []
    for _ in range(5):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for host in sources:
            target[: host.nbytes].copy_(host, non_blocking=True)
        torch.cuda.synchronize()
        rates.append(sum(host.nbytes for host in sources) / (time.perf_counter() - started))
    return statistics.median(rates)


def machine(keep_cache=False):
    """Call it first: what is free then is the card, less the context.

    The buffer that the bus test leaves in torch's cache changes how that cache fragments.
    """
    result = {"gpu": torch.cuda.get_device_name(), "free_bytes": torch.cuda.mem_get_info()[0]}
    result["bus"] = bus_bytes_per_second([torch.ones(1 << 28, dtype=torch.uint8).pin_memory()] * 4)
    if not keep_cache:
        torch.cuda.empty_cache()
    return result


def digest(tensor):
    tensor = tensor.cpu().contiguous()
    assert tensor.isfinite().all()
    return hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()
