"""One build's process."""

import gc
import os
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

import aimdo
from benchmarks.gauges import Timer, digest
from benchmarks.processes import serve
from benchmarks.workloads import flux, llama
from benchmarks.workloads.parts import forward

PATIENCE_SECONDS = 120
WARM_UP_STEPS = 5


def open_device():
    with aimdo.VBAR(1) as vbar:
        return vbar.device.type


class Flux:
    def build(self, tiny):
        device = open_device()
        inputs = flux.make_inputs(device)
        self.model = flux.build((4, 8) if tiny else (19, 38), tiny)
        self.timer = Timer(partial(forward(inputs), self.model), device)

    def offload(self, vram_limit=None):
        aimdo.configure(vram_limit=vram_limit)
        aimdo.offload(self.model)
        self.timer.steps(WARM_UP_STEPS)

    def measure(self, steps):
        before, seconds, after = aimdo.stats(), self.timer.steps(steps), aimdo.stats()
        return {
            "seconds": median(seconds),
            "digests": sorted(self.timer.digests),
            "streamed_bytes": (after.uploaded_bytes - before.uploaded_bytes) / steps,
            "vram_bytes": after.vram_bytes,
        }

    def leave_card(self):
        """A large headroom would not do: a model that was short of room a moment ago still claims
        its share of the card from other aimdo processes."""
        aimdo.restore(self.model)
        gc.collect()
        torch.cuda.empty_cache()
        aimdo.configure(vram_limit=None)  # measures the card, which withdraws that claim


class Llama:
    def build(self, tiny):
        self.model = aimdo.offload(llama.build(2 if tiny else llama.LAYERS, tiny))
        prompt = llama.tokens(self.model, llama.PROMPT_TOKENS, open_device())
        self.cache, self.token = self.model(prompt).past_key_values, prompt[:, :1]
        for turn in range(WARM_UP_STEPS):
            self.measure(turn)

    def measure(self, turn):
        """One token, since a host's speed drifts within a second. Decoding is as fast as its core,
        so both sides of a pair get the same one."""
        cores, before = sorted(os.sched_getaffinity(0)), aimdo.stats()
        os.sched_setaffinity(0, [cores[turn % len(cores)]])
        started = time.perf_counter()
        logits = self.model(self.token, past_key_values=self.cache).logits.cpu()
        seconds = time.perf_counter() - started
        os.sched_setaffinity(0, cores)
        self.cache.crop(-1)
        after = aimdo.stats()
        return {
            "seconds": seconds,
            "digests": [digest(logits)],
            "streamed_bytes": after.uploaded_bytes - before.uploaded_bytes,
            "vram_bytes": after.vram_bytes,
        }


def check_build(folder):
    """Or one that is installed elsewhere might be compared with itself."""
    for name in ("aimdo", "aimdo_core", f"aimdo_{aimdo.backend().name}"):
        path = Path(sys.modules[name].__file__)
        if not path.is_relative_to(folder):
            sys.exit(f"{name} came from {path.parent}: install it with pip's --target {folder}")


@torch.no_grad()
def main(kind, folder):
    check_build(folder)
    serve({"flux": Flux, "llama": Llama}[kind](), PATIENCE_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
