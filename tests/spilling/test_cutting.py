"""An operator whose operands have no room is cut, once that has been shown to keep its bits."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from aimdo_core.spilling import cutting
from support.spilling import in_ram, on_small_card

pytestmark = [pytest.mark.spills, pytest.mark.usefixtures("no_gradients")]
HEADS, HEAD_WIDTH, TOKENS = 16, 64, 64
WIDTH = HEADS * HEAD_WIDTH


class Attention(nn.Module):
    def __init__(self, key_heads=HEADS, **options):
        super().__init__()
        widths = (WIDTH, key_heads * HEAD_WIDTH, key_heads * HEAD_WIDTH)
        self.layers = nn.ModuleList(nn.Linear(HEAD_WIDTH, width) for width in widths)
        self.options = options | {"enable_gqa": key_heads != HEADS}

    def forward(self, x, mask=None):
        heads = (each(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in self.layers)
        return functional.scaled_dot_product_attention(*heads, mask, **self.options)


@pytest.fixture
def cuts(card, monkeypatch):
    """The length of the pieces in each call that was cut."""
    found, run = [], cutting.Cuttable.run
    monkeypatch.setattr(
        cutting.Cuttable, "run", lambda *args: found.append(args[2].length) or run(*args)
    )
    if card.context.spilling:  # what earlier tests have shown
        card.context.spilling._room.cuts.clear()
    return found


def inputs(card, count, scale=1, units=8):
    """Their queries take that many units."""
    shape = (units * card.unit // (2 * TOKENS * WIDTH), TOKENS, HEAD_WIDTH)
    return [(torch.randn(shape) * scale).to(card.device, torch.bfloat16) for _ in range(count)]


def agree(card, model, xs, *mask, free_units=5):
    def run(model):
        torch.manual_seed(0)
        outputs = (model(x, *mask) for x in xs)
        return [(each.stride(), each.cpu().clone()) for each in outputs]

    expected = on_small_card(card, model.bfloat16(), run, free_units)
    for (stride, output), (wanted_stride, wanted) in zip(run(model), expected, strict=True):
        assert stride == wanted_stride
        assert torch.equal(output, wanted)


@pytest.mark.parametrize("how", ["plain", "shared keys", "masked by head"])
def test_attention_is_cut_by_heads_from_its_second_call(card, cuts, how):
    mask = [torch.randn(HEADS, TOKENS, TOKENS).to(card.device, torch.bfloat16)]
    model = Attention(HEADS // 2, is_causal=True) if how == "shared keys" else Attention()
    agree(card, model, inputs(card, 3), *mask * (how == "masked by head"))
    assert len(cuts) == 2


def test_cut_that_changes_a_bit_is_never_used(card, cuts, monkeypatch):
    pieces = cutting.Cuttable._pieces

    def by_another_kernel(call, *args):
        for piece, begin in pieces(call, *args):
            piece.view(torch.int16)[-1, -1, -1, -1] ^= bool(begin)
            yield piece, begin

    monkeypatch.setattr(cutting.Cuttable, "_pieces", by_another_kernel)
    agree(card, Attention(), inputs(card, 2))
    assert not cuts


def test_pieces_get_vram_before_the_result_does(card, cuts, monkeypatch):
    """The result would fit, but leave none for them."""
    pieces, places = cutting.Cuttable._pieces, []

    def noting(cuttable, call, length):
        def attend(*heads, **options):
            places.extend(in_ram(card, each) for each in heads[:3] if cuts)
            return call(*heads, **options)

        return pieces(cuttable, attend, length)

    def spill_values(layer, _, values):
        torch.ones(values.shape, dtype=values.dtype, device=values.device)

    monkeypatch.setattr(cutting.Cuttable, "_pieces", noting)
    model = Attention()
    model.layers[2].register_forward_hook(spill_values)
    agree(card, model, inputs(card, 3, units=16), free_units=16)
    assert len(cuts) == 2
    assert places == [False] * 2 * 3 * HEADS


def test_result_of_zeros_shows_nothing(card, cuts):
    model = Attention()
    for layer in model.layers:
        nn.init.zeros_(layer.bias)
    agree(card, model, inputs(card, 1, scale=0) + inputs(card, 2))
    assert len(cuts) == 1


def test_attention_with_dropout_is_not_cut(card, cuts):
    agree(card, Attention(dropout_p=0.5), inputs(card, 2))
    assert not cuts


def test_product_gives_the_same_bits_whether_or_not_its_rows_do(card, cuts):
    model = nn.Sequential(nn.Linear(HEAD_WIDTH, WIDTH), nn.Linear(WIDTH, HEAD_WIDTH))
    agree(card, model, inputs(card, 2))
    (verdict,) = card.context.spilling._room.cuts.values()
    assert cuts == ([verdict.length] if verdict else [])
