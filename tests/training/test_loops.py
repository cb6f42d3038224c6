"""The program's own loop, on a card that holds a quarter of its weights, gradients and state."""

import io
from functools import partial, reduce

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrize

import aimdo
from aimdo_core.spilling import spiller
from aimdo_core.training import stepping
from aimdo_core.training.training import training_on
from support.spilling import in_ram
from support.training import Residual, agree, clip, shrink, train, width_for

pytestmark = pytest.mark.spills

OPTIMISERS = {
    "plain": partial(optim.AdamW, foreach=False),
    "foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "fused": partial(optim.AdamW, fused=True),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "fused SGD": partial(optim.SGD, momentum=0.9, fused=True),
    "NAdam": optim.NAdam,
    "ASGD": optim.ASGD,
    "Adagrad": optim.Adagrad,
    "Adafactor": optim.Adafactor,
}


def model_for(card, **options):
    return Residual(width_for(card), **options)


def moved_bytes(card):
    """By transfers, and not by an overflow."""
    return card.context.spilling.transfers.moved_bytes if card.context.spilling else 0


def state_of(optimiser):
    values = (value for state in optimiser.state.values() for value in state.values())
    return [each for each in values if isinstance(each, torch.Tensor)]


def fingerprint(tensors):
    return [each.cpu().double().sum().item() for each in tensors]


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "cut"])
def test_optimiser_gives_the_plain_weights_and_state(card, monkeypatch, name, is_cut):
    monkeypatch.setattr(stepping, "LEAST_PART_BYTES", card.unit)

    def run(model):
        optimiser = OPTIMISERS[name](model.parameters(), lr=1e-3)
        losses = train(card, model, optimiser, batches=1 + is_cut, after_backward=clip)
        return losses, fingerprint(state_of(optimiser))

    model = Residual(2 * width_for(card), depth=4) if is_cut else model_for(card)
    agree(card, model, run, free_units=12 + 12 * is_cut)
    assert aimdo.stats().uploaded_bytes > 12 * card.unit


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_wait_in_ram_between_batches_and_nothing_overflows(card, reentrant):
    overflowed, places = [], []

    def run(model):
        optimiser = optim.AdamW(model.parameters())
        losses = train(card, model, optimiser, batches=3, steps=2)
        overflowed.append(card.context.spilling and card.context.spilling.info().overflowed_bytes)
        hook = model.register_forward_hook(
            lambda *_: places.append(
                [
                    in_ram(card, each.weight.grad)
                    for each in model.layers
                    if each.weight.grad is not None
                ]
            )
        )
        losses += train(card, model, optimiser, batches=3, steps=2)
        hook.remove()
        overflowed.append(card.context.spilling and card.context.spilling.info().overflowed_bytes)
        return losses

    agree(card, model_for(card, depth=32, checkpointing=reentrant), run, free_units=32)
    assert overflowed[-1] == overflowed[-2]
    assert sum(places[-1]) >= 24


def test_next_batch_begins_while_the_last_gradients_leave(card):
    leaving = []

    def run(model):
        def note(layer, _):
            spilling, gradient = card.context.spilling, layer.weight.grad
            if spilling and gradient is not None:
                leaving.append(spilling.transfers.is_moving(gradient.untyped_storage()))

        model.layers[0].register_forward_pre_hook(note)
        return train(card, model, optim.AdamW(model.parameters()), batches=3, steps=4)

    agree(card, model_for(card, depth=32), run, free_units=32)
    assert leaving[-2:] == [True, True]


def test_gradients_return_for_the_step_once_activations_have_left_room(card):
    during, after = [], []

    def run(model):
        def note(places):
            gradients = (each.weight.grad for each in model.layers)
            places.append(sum(each is not None and in_ram(card, each) for each in gradients))

        def after_backward(model):
            note(after)
            clip(model)

        model.layers[1].weight.register_hook(lambda _: note(during))
        optimiser = optim.SGD(model.parameters(), lr=1e-3)
        return train(
            card, model, optimiser, rows=4 * width_for(card), after_backward=after_backward
        )

    agree(card, model_for(card, depth=8), run, free_units=24)
    assert during[-1] > after[-1] == 0


def test_saved_activations_leave_and_come_back(card):
    rows, spilled = width_for(card), []

    def run(model):
        model.register_forward_hook(lambda *_: spilled.append(aimdo.stats().spilled_bytes))
        return train(card, model, optim.SGD(model.parameters(), lr=1e-3), rows=rows)

    agree(card, model_for(card, depth=16), run, free_units=20)
    assert min(spilled[-3:]) >= 12 * card.unit


def test_saved_activations_return_evenly_over_the_backward_pass(card):
    moved = []

    def run(model):
        for layer in model.layers[1:]:
            layer.register_full_backward_hook(lambda *_: moved.append(moved_bytes(card)))
        first = model.requires_grad_(False).head.weight.requires_grad_()
        return train(card, model, optim.SGD([first], lr=1e-3), rows=width_for(card))

    agree(card, model_for(card, depth=31), run, free_units=24)
    start, *last_pass = moved[-30:]
    in_all = last_pass[-1] - start
    assert in_all >= 8 * card.unit
    assert in_all / 4 <= last_pass[9] - start <= in_all / 2


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_scaler(card, fused):
    def run(model):
        optimiser = optim.AdamW(model.parameters(), fused=fused)
        scaler, losses = torch.amp.GradScaler(card.device.type, init_scale=2.0**40), []
        generator = torch.Generator().manual_seed(0)
        for step in range(4):
            x = torch.randn(2, width_for(card), generator=generator).to(card.device)
            with torch.autocast(card.device.type, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update(None if step else 64.0)  # the first step overflows, and is skipped
            losses.append((loss.item(), fingerprint([model.head.weight.grad.nan_to_num()])))
            optimiser.zero_grad(set_to_none=False)
        return losses

    agree(card, model_for(card), run)


def test_casts_that_autocast_keeps_give_way(card):
    spilled = []

    def run(model):
        forward = model.forward
        model.forward = torch.autocast(card.device.type, torch.bfloat16)(forward)
        hook = model.register_forward_hook(lambda *_: spilled.append(moved_bytes(card)))
        losses = train(card, model, optim.SGD(model.parameters(), lr=1e-3), steps=1, rows=1)
        hook.remove()
        model.forward = forward
        return losses

    before = moved_bytes(card)
    agree(card, Residual(2 * width_for(card), depth=16), run, free_units=24)
    assert spilled[-1] - before >= 8 * card.unit


def test_model_of_which_only_parts_are_called(card):
    class Parts:
        def __init__(self, model):
            self.head, self.layers = model.head, model.layers

        def __call__(self, x):
            return reduce(lambda x, layer: x + layer(x).tanh(), self.layers, x)

    def run(model):
        return train(card, Parts(model), optim.AdamW(model.parameters()), batches=2)

    agree(card, model_for(card), run)


def test_moving_average(card):
    def run(model):
        averaging = optim.swa_utils.get_ema_multi_avg_fn(0.5)
        average = optim.swa_utils.AveragedModel(model, multi_avg_fn=averaging)
        optimiser = optim.AdamW(model.parameters())
        optimiser.register_step_post_hook(lambda *_: average.update_parameters(model))
        return train(card, model, optimiser), fingerprint(average.parameters())

    agree(card, model_for(card), run)


@pytest.mark.parametrize("where", [None, "cpu"])
def test_optimiser_is_saved_and_resumed(card, where):
    def run(model):
        optimiser, file = optim.AdamW(model.parameters()), io.BytesIO()
        losses = train(card, model, optimiser, steps=2)
        torch.save({"model": model.state_dict(), "optimiser": optimiser.state_dict()}, file)
        train(card, model, optimiser, steps=1)
        optimiser = optim.AdamW(model.parameters())
        file.seek(0)
        saved = torch.load(file, map_location=where)
        model.load_state_dict(saved.pop("model"))
        optimiser.load_state_dict(saved.pop("optimiser"))
        return losses + train(card, model, optimiser, steps=2), fingerprint(state_of(optimiser))

    agree(card, model_for(card), run)


def test_hook_that_writes_to_a_gradient_on_its_way_is_obeyed(card):
    def run(model):
        def shrink_all(_):
            for each in model.parameters():
                if each.grad is not None:
                    each.grad.data.mul_(0.75)

        biases = [layer.bias for layer in model.layers[::3]]
        hooks = [each.register_post_accumulate_grad_hook(shrink_all) for each in biases]
        losses = train(card, model, optim.AdamW(model.parameters()), batches=3)
        for hook in hooks:
            hook.remove()
        return losses

    agree(card, model_for(card), run)


def test_gradient_that_is_added_to_and_leaves_again_keeps_the_sum(card):
    model = aimdo.offload(model_for(card, depth=1))
    room = training_on(card.context).room
    with card.counting_tensors():
        gradient = torch.ones_like(model.head.weight)
        first = room.begin(gradient, 1, to_ram=True)
        card.context.wait()
        gradient += 1
        second = room.begin(gradient, 1, to_ram=True)
        moved = [room.transfers.finish(each, holders=1) for each in (first, second)]
    assert gradient.eq(2).all()
    assert moved == [False, True]


def test_trained_parameter_may_be_swapped(card):
    def run(model):
        optimiser = optim.AdamW(model.parameters())
        losses = train(card, model, optimiser, steps=2, batches=2)
        parametrize.register_parametrization(model.layers[1], "weight", nn.Tanh())
        losses += train(card, model, optimiser, steps=1)
        parametrize.remove_parametrizations(model.layers[1], "weight")
        return losses + train(card, model, optimiser, steps=1)

    agree(card, model_for(card), run)


def test_step_during_the_backward_pass(card):
    def run(model):
        def step(parameter):
            optimisers[parameter].step()
            optimisers[parameter].zero_grad()

        optimisers = {each: optim.AdamW([each]) for each in model.parameters()}
        hooks = [each.register_post_accumulate_grad_hook(step) for each in optimisers]
        losses = train(card, model, optim.SGD([nn.Parameter(torch.ones(1))]))
        for hook in hooks:
            hook.remove()
        return losses

    agree(card, model_for(card), run)


@pytest.mark.parametrize("name", ["foreach", "fused"])
def test_weights_are_copied_when_what_cannot_move_fills_the_card(card, caplog, name):
    def run(model):
        optimiser, held = OPTIMISERS[name](model.parameters()), []
        loss = model(torch.ones(2, width_for(card), device=card.device)).square().mean()
        for _ in range(32 + card.context.plan.ring_bytes // card.unit):
            held.append(torch.empty(card.unit, dtype=torch.uint8, device=card.device))
            held[-1].data_ptr()  # which keeps it where it is
        if aimdo.stats().weight_bytes:
            card.leave_free(card.unit // 2)
        loss.backward()
        optimiser.step()
        card.give_back()

    agree(card, model_for(card, depth=3), run, free_units=4)
    assert "copied for each use" in caplog.text


def test_state_returns_when_there_is_room_again(card):
    model = aimdo.offload(model_for(card))
    optimiser = optim.AdamW(model.parameters())
    shrink(card, 12)
    with card.counting_tensors():
        train(card, model, optimiser)
        assert sum(in_ram(card, each) for each in state_of(optimiser) if each.dim()) >= 20
        card.give_back()
        train(card, model, optimiser, steps=5)
    assert not any(in_ram(card, each) for each in state_of(optimiser) if each.dim())


def test_state_that_fits_nowhere_is_refused_before_any_weight_changes(card, caplog):
    model = model_for(card)
    before = [each.detach().clone() for each in model.parameters()]
    aimdo.offload(model)
    shrink(card, 12)
    aimdo.configure(pinned_limit=14 * card.unit)
    optimiser = optim.AdamW(model.parameters())
    assert "training needs" in caplog.text
    sizes = r"for gradients and [\d.]+ MiB for the optimiser's state.*raise pinned_limit"
    with card.counting_tensors(), pytest.raises(aimdo.ExhaustedError, match=sizes):
        train(card, model, optimiser)
    assert all(map(torch.equal, (each.cpu() for each in model.parameters()), before))
    aimdo.configure(pinned_limit=None)
    with card.counting_tensors():
        train(card, model, optimiser, steps=1)
    assert not torch.equal(model.head.weight.cpu(), before[0])


@pytest.mark.parametrize("stops", ["after a batch", "within the backward pass"])
def test_memory_goes_back_when_training_stops_before_a_step(card, monkeypatch, stops):
    def run(model):
        rows, layer = width_for(card), model.layers[8]
        train(card, model, optim.SGD(model.parameters(), lr=1e-3), batches=2, steps=2, rows=rows)
        loss = model(torch.ones(rows, rows, device=card.device)).sum()
        loss.backward(inputs=None if stops == "after a batch" else [layer.weight])
        model.zero_grad()

    model = agree(card, model_for(card, depth=16), run, free_units=20)
    monkeypatch.setattr(spiller, "LINGER_SECONDS", 0)
    card.context.spilling._poll()
    assert aimdo.stats(model).weight_bytes
    assert card.context.spilling.transfers.ram_bytes() == 0
