"""The cost of ten times the layers, pages and models; and of recording. See docs/benchmarks.md."""

import gc
import sys
import time
import timeit

import torch
from torch import nn

import aimdo
from aimdo_core.device import history
from aimdo_core.device.registry import open_device
from aimdo_core.memory.vbar import VBAR
from benchmarks.common import harness

WIDTH = 128  # the smallest that is offloaded
LAYER_BYTES = 4 * WIDTH * WIDTH
CONTEXT = open_device(aimdo.backend(), None)
X = torch.ones(1, WIDTH, device=CONTEXT.torch_device)


def timed(action):
    started = time.perf_counter()
    action()
    CONTEXT.wait()
    return time.perf_counter() - started


def stack(layers):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))


def run_models(models, limit):
    def step():
        for model in models:
            model(X)

    aimdo.configure(vram_limit=limit)
    set_up = timed(lambda: [[aimdo.offload(model) for model in models], step()])
    steps = [timed(step) for _ in range(6)]
    assert aimdo.stats().resident_bytes < aimdo.stats().weight_bytes
    return set_up + steps[0], min(steps)


def layers(count):
    return run_models([stack(count)], count * LAYER_BYTES // 2)


def models(count):
    return run_models([stack(16) for _ in range(count)], count << 20)


def pages(count):
    size = CONTEXT.granularity
    aimdo.configure(vram_limit=count * size // 2)
    with VBAR(count * size, CONTEXT, size) as vbar:

        def step():
            for offset in range(0, vbar.size, size):
                if vbar.fault(offset, 1):
                    vbar.unpin(offset, 1)

        return timed(step), min(timed(step) for _ in range(20))


@torch.no_grad()
def main():
    layers(100)
    all_met = True
    on_gpu = CONTEXT.torch_device.type != "cpu"
    for case, most in ((layers, 10_000), (pages, 10_000 if on_gpu else 1000), (models, 1000)):
        costs = []
        for count in (most // 10, most):
            gc.collect()
            aimdo.stats()
            costs.append([seconds / count * 1e6 for seconds in case(count)])
            set_up, step = costs[-1]
            print(f"{count} {case.__name__}: {set_up:.1f} us each to set up, {step:.2f} a pass")
        for label, few, many in zip(("set-up", "pass"), *costs, strict=True):
            all_met &= harness.verdict(f"{label} for each, many / few", many / few, 1.25)
    seconds = sum(
        timeit.timeit(part, number=1000) / 1000
        for part in (CONTEXT.history._ask_torch, CONTEXT.history._measure)
    )
    share = seconds / history.FIRST_INTERVAL_SECONDS
    return 0 if harness.verdict("share of time spent recording", share, 0.01) and all_met else 1


if __name__ == "__main__":
    sys.exit(main())
