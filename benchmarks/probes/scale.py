"""The cost of ten times the layers, pages and models, with half resident; and of recording."""

import gc
import time
import timeit

import torch
from torch import nn

import aimdo
from aimdo_core.device import history
from aimdo_core.device.registry import open_device
from aimdo_core.memory.vbar import VBAR

WIDTH = 128  # the smallest that is offloaded
LAYER_BYTES = 4 * WIDTH * WIDTH


def _device():
    return open_device(aimdo.backend(), None)


def _timed(action):
    device, started = _device(), time.perf_counter()
    action()
    device.wait()
    return time.perf_counter() - started


def _stack(layers):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))


@torch.no_grad()
def _run_models(models, limit):
    x = torch.ones(1, WIDTH, device=_device().torch_device)

    def step():
        for model in models:
            model(x)

    aimdo.configure(vram_limit=limit)
    set_up = _timed(lambda: [[aimdo.offload(model) for model in models], step()])
    steps = [_timed(step) for _ in range(6)]
    assert aimdo.stats().resident_bytes < aimdo.stats().weight_bytes
    return set_up + steps[0], min(steps)


def _run_pages(count):
    size = _device().granularity
    aimdo.configure(vram_limit=count * size // 2)
    with VBAR(count * size, _device(), size) as vbar:

        def step():
            for offset in range(0, vbar.size, size):
                if vbar.fault(offset, 1):
                    vbar.unpin(offset, 1)

        return _timed(step), min(_timed(step) for _ in range(20))


def _growth(job, run, most):
    """The cost for each, at the larger count, and as a ratio to that at a tenth of it."""
    _run_models([_stack(100)], 50 * LAYER_BYTES)  # so that neither count pays for a first use
    costs, most = [], most // 10 if job.check else most
    for count in (most // 10, most):
        gc.collect()
        aimdo.stats()
        costs.append([seconds / count for seconds in run(count)])
    (few_set_up, few_pass), (set_up, each_pass) = costs
    growth = {"set_up_growth": set_up / few_set_up, "pass_growth": each_pass / few_pass}
    return {"start_seconds": set_up, "seconds": each_pass} | growth


def layers(job):
    return _growth(job, lambda n: _run_models([_stack(n)], n * LAYER_BYTES // 2), 10_000)


def models(job):
    return _growth(job, lambda n: _run_models([_stack(16) for _ in range(n)], n << 20), 1000)


def pages(job):
    return _growth(job, _run_pages, 1000 if job.simulated else 10_000)


def recording(job):
    model = _stack(100)
    _run_models([model], 50 * LAYER_BYTES)
    parts = (_device().history._ask_torch, _device().history._measure)
    seconds = sum(timeit.timeit(part, number=1000) / 1000 for part in parts)
    return {"seconds": seconds, "share_of_time": seconds / history.FIRST_INTERVAL_SECONDS}
