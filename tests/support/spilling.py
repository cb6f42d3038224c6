"""Models whose activations and caches outgrow a card, and a card that is too small for them."""

import copy

import torch
from torch import nn
from torch.nn import functional

import aimdo

WIDTH = 256


def rows_for(card, units=1):
    """Of float32 activations that take that many of the card's units."""
    return units * card.unit // (4 * WIDTH)


def random_input(card, units=2):
    return torch.randn(rows_for(card, units), WIDTH).to(card.device)


class Block(nn.Module):
    """Its peak is 11 times its input, of which no operator needs more than 8."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.mix(normed).view(-1, 2, WIDTH // 2).flip(1).flatten(1)
        return x + self.down(functional.gelu(self.up(x))) * normed


class Skips(nn.Module):
    """Keeps each layer's output to the end, as a U-Net does, and then lets `visit` see them."""

    def __init__(self, depth=12, visit=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.visit = visit

    def forward(self, x, each=None):
        kept = []
        for layer in self.layers:
            x = layer(x).tanh()
            kept.append(x)
            if each:
                each(kept)
        if self.visit:
            self.visit(kept)
        for skip in kept:
            x = x * 0.5 + skip
        return x


def on_small_card(card, model, run, free_units):
    """Returns what `run` gives with the plain model, and leaves that much free for the other."""
    with torch.no_grad():
        expected = run(copy.deepcopy(model).to(card.device))
    aimdo.offload(model)
    aimdo.configure(headroom=card.unit)
    card.leave_free((free_units + 1) * card.unit + card.context.plan.ring_bytes)
    return expected


def agree(card, x, model, **options):
    expected = on_small_card(card, model, lambda model: model(x, **options), 14)
    for _ in range(2):
        assert torch.equal(model(x, **options), expected)
    assert aimdo.stats().verdict == "spill"


def in_ram(card, tensor):
    from aimdo_core.torch_compat.storage_layout import address_of

    address = address_of(tensor.untyped_storage())
    return bool(card.library.aimdo_spill_is_in_ram(card.context.handle, address))


def moved_bytes(card):
    return card.context.spilling.figures().moved_bytes


def put_in_ram(card, flat_bytes):
    """A copy, at the start of a storage that is large enough to be tracked."""
    storage = card.context.spilling._room.mover._in_ram(max(len(flat_bytes), 1 << 20))
    copied = torch.empty(0, dtype=torch.uint8, device=card.device).set_(storage)
    assert in_ram(card, copied)
    return copied[: len(flat_bytes)].copy_(flat_bytes)


def watched(card, action):
    """Does it as a model would whose last pass was short of memory."""
    from aimdo_core.device.spill import Pass
    from aimdo_core.engine.model import _spilling_on
    from aimdo_core.spilling import interception

    spiller, record = _spilling_on(card.context), Pass()
    record.was_short = True
    spiller.enter_call(record)
    try:
        assert interception.is_on()
        return action()
    finally:
        spiller.leave_call(record)
