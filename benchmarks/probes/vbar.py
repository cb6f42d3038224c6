"""A fault and an unpin of a resident range, from Python, with no comparison of signatures."""

import timeit

import torch

import aimdo
from benchmarks.peers import comfy_aimdo_vbar

RANGE_BYTES, CALLS = 3072 * 3072 * 2, 10_000


def fault(job):
    torch.zeros(1, device=job.device)  # comfy-aimdo works in the context that torch has made
    if job.run.is_ours:
        vbar, address = aimdo.VBAR(8 << 30), 0
    else:
        _, vbar = comfy_aimdo_vbar(RANGE_BYTES)
        _, address, _ = vbar.alloc(RANGE_BYTES)
        vbar.prioritize()

    def hit():
        assert vbar.fault(address, RANGE_BYTES) is not None
        vbar.unpin(address, RANGE_BYTES)

    return {"seconds": min(timeit.repeat(hit, number=CALLS, repeat=5)) / CALLS}
