"""Recorded routing, fitted to a larger model, and what simple caches would miss of it."""

from collections import Counter, OrderedDict
from pathlib import Path

import torch

# Subjects change every 256 tokens, so the timed ones span a change.
WARM_UP_TOKENS, TIMED_TOKENS = 128, 256
FILE = Path(__file__).parents[2] / ".cache/routing.pt"


def load(job):
    """Records it the first time. A check compares only outputs, so random routing will do."""
    if job.check and not job.routing:
        scores = torch.rand(1, 512, 24, 32, generator=torch.Generator().manual_seed(0))
        return scores.topk(8).indices
    path = Path(job.routing or FILE)
    if not path.exists():
        from benchmarks.mixture.record import record

        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(record(), path)
    return torch.load(path)


def enlarge(recorded, layers, experts):
    """The chosen experts, by token, layer and rank, for subjects that follow one another.

    A layer is several recorded ones side by side, and a token keeps a random few of what each
    chose. So the skew is the recorded one, and so is the locality, relative to chance.
    """
    recorded = recorded.flatten(0, 1).long()
    tokens, had_layers, chosen = recorded.shape
    had_experts = int(recorded.max()) + 1
    parts, generator = experts // had_experts, torch.Generator().manual_seed(0)
    picked = recorded[:, torch.arange(layers * parts) % had_layers]
    picked = picked.view(tokens, layers, parts, chosen) + had_experts * torch.arange(parts)[:, None]
    kept = torch.rand(picked.shape, generator=generator).argsort()[..., : chosen // parts]
    return picked.gather(-1, kept).flatten(2)


def _lru_misses(uses, room, skipped):
    held, misses = OrderedDict(), 0
    for time, expert in enumerate(uses):
        misses += time >= skipped and expert not in held
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > room:
            held.popitem(last=False)
    return misses


def beside_simple(miss_rate, routing, room, warm_up=WARM_UP_TOKENS):
    """With room for that many experts, after that many tokens. The most used are chosen with
    hindsight, and LRU is the better of one for all layers and one for each."""
    _, layers, chosen = routing.shape
    named = routing * layers + torch.arange(layers)[:, None]
    counted = Counter(named[warm_up:].flatten().tolist())
    in_each = sum(
        _lru_misses(uses.flatten().tolist(), (room + layer) // layers, warm_up * chosen)
        for layer, uses in enumerate(named.unbind(1))
    )
    shared = _lru_misses(named.flatten().tolist(), room, warm_up * layers * chosen)
    lru = min(in_each, shared) / counted.total()
    most_used = sum(count for _, count in counted.most_common()[room:]) / counted.total()
    return {
        "room_experts": room,
        "lru_miss_rate": lru,
        "most_used_miss_rate": most_used,
        "misses_over_simple": miss_rate / max(min(lru, most_used), 1 / counted.total()),
    }
