"""A pass whose activations do not fit gives the plain model's bits."""

from functools import partial

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.spilling import interception, spiller
from support.spilling import (
    WIDTH,
    Block,
    Skips,
    agree,
    in_ram,
    moved_bytes,
    on_small_card,
    put_in_ram,
    random_input,
    rows_for,
    watched,
)

pytestmark = pytest.mark.spills


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_idle_tensors_give_way_from_the_middle_of_the_first_pass(card, mode):
    x, seen = random_input(card), []
    model = Skips(visit=lambda kept: seen.append([in_ram(card, each) for each in kept]))
    expected = on_small_card(card, model, lambda model: model(x), 14)
    for _ in range(2):
        with mode():
            assert torch.equal(model(x), expected)
        assert 4 <= sum(seen[-1]) <= 10
        assert aimdo.stats(model).verdict == "spill"
    assert any(seen[1][:2]), "they were made before memory ran short, and have been idle longest"
    assert aimdo.stats().spilled_bytes == 0


def test_nothing_is_watched_while_there_is_room(card):
    x, seen = random_input(card), []
    model = Skips(visit=lambda kept: seen.append(interception.is_on()))
    on_small_card(card, model, lambda model: model(x), 14)
    with torch.no_grad():
        model(x[:8])
        model(x)
        assert not interception.is_on()
        card.give_back()
        model(x)
        model(x)
    assert seen[1:] == [False, True, True, False]
    assert aimdo.stats(model).verdict == "fits"


def test_later_blocks_make_room_beforehand(card):
    x, model = random_input(card, 4), nn.Sequential(*(Block() for _ in range(3)))
    expected = on_small_card(card, model, lambda model: model(x), 35)
    with torch.no_grad():
        assert torch.equal(model(x), expected)
        overflowed, moved = card.context.spilling.info().overflowed_bytes, moved_bytes(card)
        assert torch.equal(model(x), expected)
    assert card.context.spilling.info().overflowed_bytes == overflowed
    assert 0 < moved_bytes(card) - moved <= 3 * 6 * x.nbytes


@pytest.mark.usefixtures("no_gradients")
def test_room_is_made_only_once_for_a_small_input_after_a_large_one(card):
    """A product's need is guessed from its largest operand, which is now its weight."""
    x, model = random_input(card), nn.Linear(WIDTH, rows_for(card), bias=False)
    aimdo.offload(model)
    forecast, steps = card.context.spilling._room.forecast, []
    for count in (2 * WIDTH, 1, 1):
        before = forecast.now
        watched(card, partial(model, x[:count].clone()))
        steps.append(forecast.now - before)
    assert steps[1:] == [1, 0]


def test_tensors_leave_and_return_behind_other_operators(card, monkeypatch):
    from aimdo_core.spilling.operation import Operation

    x, model = random_input(card, 4), nn.Sequential(*(Block() for _ in range(3)))
    expected = on_small_card(card, model, lambda model: model(x), 35)
    hidden, finish = [], Operation.finish

    def noting(operation, *arguments):
        hidden.extend(move.to_ram for move in operation._moves)
        return finish(operation, *arguments)

    monkeypatch.setattr(Operation, "finish", noting)
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(model(x), expected)
    assert hidden.count(True) >= 2
    assert hidden.count(False) >= 2


@pytest.mark.usefixtures("no_gradients")
def test_tensor_leaves_while_an_operator_reads_another_from_ram(card, monkeypatch):
    from aimdo_core.spilling.operation import Operation

    def visit(kept):
        for spilled in kept[6:10]:
            kept.append(spilled.neg())
            kept.append(kept[-1].sin())

    x, hidden, finish = random_input(card), [], Operation.finish

    def noting(operation, *arguments):
        if any(each.in_ram for each in operation.operands):
            hidden.extend(move.to_ram for move in operation._moves)
        return finish(operation, *arguments)

    monkeypatch.setattr(Operation, "finish", noting)
    agree(card, x, Skips(visit=visit))
    assert True in hidden


@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize(
    ("read", "copies"),
    [
        (lambda x: x.t().contiguous(), 1),
        (lambda x: x.new_ones(x.t().shape) + x.t(), 1),
        (lambda x: x.t().neg(), 0),
        (lambda x: x[:, ::2].contiguous(), 0),
    ],
    ids=["transposed", "added to rows", "in its own order", "every other"],
)
def test_tensor_in_ram_is_copied_first_only_to_be_read_across(card, read, copies):
    def act():
        mover = card.context.spilling._room.mover
        spilled = put_in_ram(card, x.flatten().view(torch.uint8)).view(x.dtype).view(x.shape)
        before = mover.moved_bytes
        return read(spilled), mover.moved_bytes - before

    x = random_input(card)
    result, moved = watched(card, act)
    assert torch.equal(result, read(x))
    assert moved == copies * x.nbytes


@pytest.mark.parametrize("free_units", [3, 10])
def test_operator_larger_than_the_card_runs(card, free_units):
    x, model = random_input(card), Block()
    expected = on_small_card(card, model, lambda model: model(x), free_units)
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(model(x), expected)


def test_convolutions_keep_their_kernels(card):
    """cuDNN takes another one if it cannot have its workspace."""
    side = int((card.unit // 32) ** 0.5)
    layers = (nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.Upsample(scale_factor=2))
    model = nn.Sequential(*layers, nn.Conv2d(32, 32, 3, padding=1)).bfloat16()
    x = torch.randn(1, 32, side, side).to(card.device, torch.bfloat16)
    expected = on_small_card(card, model, lambda model: model(x), 10)
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    assert aimdo.stats().verdict == "spill"


def test_random_numbers_are_drawn_once(card):
    x, model = random_input(card), nn.Sequential(Skips(6), nn.Dropout(), Skips(6), nn.Dropout())

    def run(model):
        torch.manual_seed(1)
        return model(x)

    expected = on_small_card(card, model, run, 6)
    with torch.no_grad():
        assert torch.equal(run(model), expected)


def test_gradients_are_the_plain_models(card):
    x, model = random_input(card), nn.Sequential(Block(), Block())

    def run(model):
        with torch.enable_grad():
            model(x).square().mean().backward()
        return [each.grad.cpu() for each in model.parameters()]

    expected = on_small_card(card, model, run, 20)
    assert all(map(torch.equal, run(model), expected))
    assert moved_bytes(card)


def test_method_other_than_forward_spills(card):
    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = Skips()

        def decode(self, x):
            return self.decoder(x).clamp(-1, 1)

    x, model = random_input(card), Codec()
    expected = on_small_card(card, model, lambda model: model.decode(x), 14)
    with torch.no_grad(), card.counting_tensors():
        assert torch.equal(model.decode(x), expected)
    assert aimdo.stats(model).verdict == "spill"


def test_weights_get_room_from_tensors(card):
    x = random_input(card)
    model = nn.Sequential(Skips(), nn.Linear(WIDTH, 8))
    table = nn.Linear(WIDTH, rows_for(card, 6))
    model[0].head, outputs = table, []
    model[0].register_forward_pre_hook(
        lambda skips, _: setattr(skips, "visit", lambda kept: outputs.append(skips.head(x[:1])))
    )
    expected = on_small_card(card, model, lambda model: model(x), 8)
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    assert torch.equal(*outputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow_without_gpu
def test_compiled_code_spills(card, untimed_kernels):
    x, model = random_input(card), Skips(8)
    try:
        expected = on_small_card(card, model, lambda model: torch.compile(model)(x), 10)
        compiled = torch.compile(model)
        with torch.no_grad():
            assert torch.equal(compiled(x), expected)
            overflowed = card.context.spilling.info().overflowed_bytes
            assert torch.equal(compiled(x), expected)
        assert aimdo.stats().verdict == "spill"
        assert card.context.spilling.info().overflowed_bytes == overflowed
    finally:
        torch.compiler.reset()


def test_ram_goes_back_when_it_is_no_longer_needed(card, monkeypatch):
    x, model = random_input(card), Skips()
    on_small_card(card, model, lambda model: model(x), 14)
    with torch.no_grad():
        model(x)
    assert card.context.spilling.figures().locked_bytes
    monkeypatch.setattr(spiller, "LINGER_SECONDS", 0)
    card.context.spilling._poll()
    assert not card.context.spilling.figures().locked_bytes
