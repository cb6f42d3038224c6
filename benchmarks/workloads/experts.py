"""A 19.9 GB mixture whose experts are separate modules, with Zipf routing, on a 12 GiB card."""

import time
from collections import Counter
from statistics import mean

import torch
from torch import nn
from torch.nn import functional

import aimdo
from benchmarks.common import harness, workload
from benchmarks.common.gauges import digest, machine

JOBS = {"plain": 0, "aimdo": 12}
LAYERS, EXPERTS, CHOSEN, WIDTH, INNER = 16, 24, 2, 2048, 4096
EXPERT_BYTES = 3 * WIDTH * INNER * 2
ZIPF_EXPONENT = 1.5
WARM_UP_TOKENS, TIMED_TOKENS = 300, 200


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER, False), nn.Linear(WIDTH, INNER, False)
        self.down = nn.Linear(INNER, WIDTH, False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        dense = (nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))) for _ in range(LAYERS))
        self.dense = nn.ModuleList(dense)
        self.experts = nn.ModuleList(Expert() for _ in range(LAYERS * EXPERTS))
        self.routed = []

    def forward(self, x, scores):
        for layer, dense in enumerate(self.dense):
            x = functional.rms_norm(x + dense(x), [WIDTH])
            # As in real models, the host learns the route from the GPU.
            chosen = [layer * EXPERTS + i for i in scores[layer].topk(CHOSEN).indices.tolist()]
            x = x + sum(self.experts[index](x) for index in chosen)
            self.routed += chosen
        return x


def draw_inputs(count):
    generator = torch.Generator().manual_seed(0)
    ranks = torch.stack([torch.randperm(EXPERTS, generator=generator) + 1 for _ in range(LAYERS)])
    noise = torch.empty(count, LAYERS, EXPERTS).exponential_(generator=generator)
    tokens = torch.randn(count, 1, WIDTH, generator=generator).to("cuda", torch.bfloat16)
    return zip(tokens, (ranks**-ZIPF_EXPONENT / noise).to("cuda"), strict=True)


@torch.no_grad()
def measure(job):
    result = machine()
    with torch.device("meta"):
        model = Mixture()
    workload.fill(model)
    model = aimdo.offload(model) if job["name"] == "aimdo" else model.to("cuda")
    outputs, seconds, uploaded = [], [], []
    for x, scores in draw_inputs(WARM_UP_TOKENS + TIMED_TOKENS):
        started = time.perf_counter()
        outputs.append(model(x, scores).cpu())
        seconds.append(time.perf_counter() - started)
        uploaded.append(aimdo.stats().uploaded_bytes)
    return result | {
        "seconds": mean(seconds[WARM_UP_TOKENS:]),
        "digest": digest(torch.stack(outputs)),
        "uploaded": uploaded,
        "routed": model.routed[WARM_UP_TOKENS * LAYERS * CHOSEN :],
        "dense_bytes": sum(parameter.nbytes for parameter in model.dense.parameters()),
        "resident_bytes": aimdo.stats().resident_bytes,
    }


def report(results):
    plain, ours = results["plain"], results["aimdo"]
    streamed = (ours["uploaded"][-1] - ours["uploaded"][WARM_UP_TOKENS - 1]) / TIMED_TOKENS
    routed = LAYERS * CHOSEN * EXPERT_BYTES
    staying = (ours["resident_bytes"] - ours["dense_bytes"]) // EXPERT_BYTES
    rarest = Counter(ours["routed"]).most_common()[staying:]
    hindsight = sum(count for _, count in rarest) * EXPERT_BYTES / TIMED_TOKENS
    blind = routed * (1 - staying / (LAYERS * EXPERTS))
    print(
        f"  {1 / ours['seconds']:.1f} tokens/s, and {1 / plain['seconds']:.1f} on the whole card. "
        f"Of {routed / 1e6:.0f} MB routed to for a token, {streamed / 1e6:.0f} MB are uploaded.\n"
        f"  Keeping any {staying} experts would upload {blind / 1e6:.0f} MB, and the best "
        f"{staying}, with hindsight, {hindsight / 1e6:.0f} MB"
    )
    yield "unlike outputs", int(plain["digest"] != ours["digest"]), 0
    used = routed + ours["dense_bytes"]
    yield "first token's uploads / what it uses", ours["uploaded"][0] / used, 1.1
    yield "later uploads / those of keeping any experts", streamed / blind, 0.5


if __name__ == "__main__":
    harness.serve(measure)
