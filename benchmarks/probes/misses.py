"""Counts the cache's misses on recorded routing, beside simple caches'. The simulator will do."""

import argparse
import sys

import torch
from torch import nn

import aimdo
from benchmarks.common import harness
from benchmarks.mixture import routing

LAYERS, EXPERTS, EXPERT_BYTES = 48, 128, 1 << 16
# About what 16 and 24 GiB hold of Qwen3-30B-A3B's experts, and more.
SHARES = (0.2, 0.35, 0.5)


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        shape = (EXPERTS, 1, EXPERT_BYTES // 4)
        self.stacks = nn.ParameterList(torch.ones(shape) for _ in range(LAYERS))

    def forward(self, chosen):
        return [stack[ids] for stack, ids in zip(self.stacks, chosen, strict=True)]


@torch.no_grad()
def miss_rate(chosen, share):
    """Returns how many experts it had room for too."""
    aimdo.configure(vram_limit=int(share * LAYERS * EXPERTS * EXPERT_BYTES))
    model = aimdo.offload(Stacks())
    for time, token in enumerate(chosen.to(model.stacks[0].device)):
        if time == routing.WARM_UP_TOKENS:
            before = aimdo.stats(model).uploaded_bytes
        model(token)
    figures = aimdo.stats(model)
    aimdo.restore(model)
    read_bytes = chosen[routing.WARM_UP_TOKENS :].numel() * EXPERT_BYTES
    return (figures.uploaded_bytes - before) / read_bytes, figures.resident_bytes // EXPERT_BYTES


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.mixture.misses", description=__doc__)
    parser.add_argument("routing", help="a file from python -m benchmarks.mixture.record")
    chosen = routing.enlarge(torch.load(parser.parse_args().routing), LAYERS, EXPERTS)
    chosen, met = chosen[: routing.WARM_UP_TOKENS + routing.TIMED_TOKENS], []
    for share in SHARES:
        ours, room = miss_rate(chosen, share)
        simple = routing.simple_miss_rates(chosen, room)
        rates = (f"{name} {rate:.1%}" for name, rate in (simple | {"aimdo": ours}).items())
        print(f"Room for {room / LAYERS / EXPERTS:.0%}:", ", ".join(rates))
        ratio = ours / min(simple.values())
        met.append(harness.verdict("misses / a simple cache's", ratio, routing.MOST_MISSES))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
