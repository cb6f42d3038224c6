"""Several models in one call, and one after another."""

import copy
from types import SimpleNamespace

import pytest
import torch

import aimdo
from support.models import MIB, Runner, input_for, stack


@pytest.mark.parametrize("kind", [list, tuple])
def test_list_is_offloaded_counted_and_restored(card, kind):
    first, second = stack(4), stack(6)
    plain, x = copy.deepcopy(second).to(card.device), input_for(second, card)
    second.register_buffer("cache", torch.zeros(MIB))
    target = kind([first, SimpleNamespace(components={"net": second}), first])
    assert aimdo.offload(target) is target
    assert torch.equal(second(x), plain(x))
    figures = aimdo.stats(target)
    assert (figures.weight_bytes, figures.kept_names) == (10 * MIB, ("1.net.cache",))
    assert aimdo.restore(target) is target
    assert aimdo.stats().weight_bytes == 0


@pytest.mark.parametrize(("other", "cause"), [("path", "a str"), ([], "an empty list")])
def test_list_with_something_else_is_refused_whole(card, other, cause):
    model = stack(2)
    with pytest.raises(aimdo.ArgumentTypeError, match=cause):
        aimdo.offload([model, other])
    assert aimdo.stats(model).weight_bytes == 0


def test_list_takes_no_checkpoint(card, tmp_path):
    with pytest.raises(aimdo.UsageError, match="each with its own"):
        aimdo.offload([stack(2)], checkpoint=tmp_path)


@pytest.mark.parametrize("layers", [20, 48])
def test_second_transformer_has_the_memory_after_two_steps(card, layers):
    """As Wan's pipeline changes from one to the other, for each video."""
    aimdo.configure(vram_limit="32MiB")
    runs = Runner(card, layers), Runner(card, layers)
    runs[0].step(8)
    steady = runs[0].step()
    for run in (runs[1], runs[0], runs[1]):
        run.step(2)
        assert run.stats.resident_bytes >= min(layers, 24) * MIB
        assert run.step() <= steady + 2 * MIB
        run.step(5)


def test_models_that_take_turns_do_not_displace_each_other(card):
    """As a transformer that runs twice a step does with a ControlNet."""
    aimdo.configure(vram_limit="32MiB")
    twice, once = Runner(card, 20), Runner(card, 20)
    for step in range(12):
        if step == 6:
            evicted = aimdo.stats().evicted_bytes
        once.step()
        twice.step(2)
    assert aimdo.stats().evicted_bytes == evicted
