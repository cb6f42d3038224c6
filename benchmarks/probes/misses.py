"""Counts the cache's misses on recorded routing, beside simple caches'. The simulator will do."""

from functools import partial

import torch
from torch import nn

import aimdo
from benchmarks.mixture import routing

LAYERS, EXPERTS, EXPERT_BYTES = 48, 128, 1 << 16


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        shape = (EXPERTS, 1, EXPERT_BYTES // 4)
        self.stacks = nn.ParameterList(torch.ones(shape) for _ in range(LAYERS))

    def forward(self, chosen):
        return [stack[ids] for stack, ids in zip(self.stacks, chosen, strict=True)]


@torch.no_grad()
def _count(share, job):
    chosen = routing.enlarge(routing.load(job), LAYERS, EXPERTS)
    chosen = chosen[: routing.WARM_UP_TOKENS + routing.TIMED_TOKENS]
    aimdo.configure(vram_limit=int(share * LAYERS * EXPERTS * EXPERT_BYTES))
    model = aimdo.offload(Stacks())
    for time, token in enumerate(chosen.to(model.stacks[0].device)):
        if time == routing.WARM_UP_TOKENS:
            before = aimdo.stats(model).uploaded_bytes
        model(token)
    figures = aimdo.stats(model)
    read_bytes = chosen[routing.WARM_UP_TOKENS :].numel() * EXPERT_BYTES
    rate = (figures.uploaded_bytes - before) / read_bytes
    room = figures.resident_bytes // EXPERT_BYTES
    return {"miss_rate": rate} | routing.beside_simple(rate, chosen, room)


# About what 16 and 24 GiB hold of Qwen3-30B-A3B's experts, and more.
fifth, third, half = (partial(_count, share) for share in (0.2, 0.35, 0.5))
