"""Recorded routing, fitted to a larger model, and what simple caches would miss of it."""

from collections import Counter, OrderedDict

import torch

# Subjects change every 256 tokens, so the timed ones span a change.
WARM_UP_TOKENS, TIMED_TOKENS = 128, 256
# Times those of the better simple cache.
MOST_MISSES = 1.1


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


def simple_miss_rates(routing, room, warm_up=WARM_UP_TOKENS):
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
    return {
        "LRU": min(in_each, shared) / counted.total(),
        "most used": sum(count for _, count in counted.most_common()[room:]) / counted.total(),
    }
