"""One of the soak's processes."""

import copy
import ctypes
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import aimdo
from aimdo_core.device.registry import open_device
from benchmarks.gauges import ram_bytes
from benchmarks.processes import serve

THREADS, DEPTH, ROWS = 4, 24, (1, 64, 1024)
WIDTH, ROUND_SECONDS = int(sys.argv[1]), float(sys.argv[2])
DEVICE = aimdo.VBAR(1).device
ON_GPU = DEVICE.type != "cpu"
BLOCK_BYTES = 24 * WIDTH * WIDTH
PATIENCE_SECONDS = 90


def build():
    """Between them they take every route: fused operators, the fast path and lookups."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    blocks = [
        [nn.Linear(WIDTH, 6 * WIDTH), nn.GELU(), nn.Linear(6 * WIDTH, WIDTH), nn.LayerNorm(WIDTH)]
        for _ in range(2 * DEPTH)
    ]
    encoder = nn.TransformerEncoder(layer, DEPTH)
    for weight in encoder.parameters():
        weight.data += 0.01 * torch.randn_like(weight)  # or every layer would be the same
    return [
        encoder,
        nn.Sequential(*(part for block in blocks[:DEPTH] for part in block)),
        nn.Sequential(nn.Embedding(32000, WIDTH), *(p for block in blocks[DEPTH:] for p in block)),
    ]


@torch.no_grad()
def prepare(folder):
    with DEVICE:
        models = [model.bfloat16().eval() for model in build()]
        inputs = [torch.randn(1, rows, WIDTH).bfloat16() for rows in ROWS]
        tokens = [torch.randint(32000, (1, rows)) for rows in ROWS]
    cases = [(i, x, models[i](x)) for i, xs in enumerate([inputs, inputs, tokens]) for x in xs]
    save_file(models[2].state_dict(), folder / "model.safetensors")
    models[2] = copy.deepcopy(models[2].to("meta"))
    aimdo.configure(vram_limit=DEPTH * BLOCK_BYTES // 2)  # so that one starts packed
    aimdo.offload(models[0])
    aimdo.offload(models[1], compress=True)
    aimdo.offload(models[2], checkpoint=folder)
    return [(models[index], x, expected) for index, x, expected in cases]


@torch.no_grad()
def work(cases, seed, seconds):
    chance, counts, held = random.Random(seed), Counter(), []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        model, x, expected = chance.choice(cases)
        try:
            size, stamp = chance.randrange(1, 2 * BLOCK_BYTES), chance.randrange(256)
            held.append((torch.full((size,), stamp, dtype=torch.uint8, device=DEVICE), stamp))
            for _ in range(chance.randint(1, 6)):
                counts["wrong"] += not torch.equal(model(x), expected)
                counts["passes"] += 1
            while len(held) > chance.randrange(3):
                tensor, stamp = held.pop(0)
                counts["wrong"] += not tensor.min() == stamp == tensor.max()
                del tensor
            if chance.random() < 0.05:
                aimdo.configure(vram_limit=chance.choice([None, DEPTH * BLOCK_BYTES]))
        except Exception:
            counts["errors"] += 1
            if counts["errors"] == 1:
                traceback.print_exc()
    return counts


def let_go():
    aimdo.configure(vram_limit=None, headroom="1TiB")
    open_device(aimdo.backend(), None).rest_ring()  # which does not make way for headroom
    time.sleep(0.6)  # for the tensors that weights are unpacked into
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    aimdo.configure(headroom=None)
    ctypes.CDLL(None).malloc_trim(0)


def take_own_stream():
    """For good: torch keeps a BLAS workspace for each pairing of a thread and a stream."""
    if ON_GPU:
        torch.cuda.set_stream(torch.cuda.Stream())


class Soak:
    def __init__(self, folder, pool):
        self.folder, self.pool = Path(folder), pool
        self.totals = Counter(passes=0, wrong=0, errors=0)

    def prepare(self):
        self.cases = prepare(self.folder)

    def run_round(self, seconds):
        seeds = range(self.totals["passes"], self.totals["passes"] + THREADS)
        for counts in self.pool.map(work, [self.cases] * THREADS, seeds, [seconds] * THREADS):
            self.totals.update(counts)
        figures = aimdo.stats()
        let_go()
        return dict(self.totals) | {
            "ram_mib": (ram_bytes("RssAnon") + figures.saved_bytes) >> 20,  # as if unpacked
            "torch_mib": torch.cuda.memory_reserved() >> 20,
            "aimdo_mib": aimdo.stats().vram_bytes >> 20,
            "uploaded_gib": figures.uploaded_bytes >> 30,
            "evicted_gib": figures.evicted_bytes >> 30,
            "saved_mib": figures.saved_bytes >> 20,
        }


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(THREADS, initializer=take_own_stream) as threads,
    ):
        serve(Soak(scratch, threads), ROUND_SECONDS + PATIENCE_SECONDS)
