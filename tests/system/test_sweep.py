"""Fails each driver call of a model's life in turn. native/sweep does so for the core alone."""

import copy
from contextlib import nullcontext, suppress

import pytest
import torch

import aimdo
from support.mixtures import Mixture, inputs
from support.models import MIB, input_for, save, stack

QUIET_ROUNDS = 10


@pytest.mark.sim
@pytest.mark.parametrize("times", [1, 10**6], ids=["once", "lasting"])
@torch.no_grad()
def test_any_driver_call_may_fail(card, tmp_path, times):
    plain = stack(3)
    path = save(plain.state_dict(), tmp_path / "model.safetensors")
    x, empty = input_for(plain, card, 1), copy.deepcopy(plain).to("meta")
    expected = plain(x)

    def live(model):
        aimdo.configure(vram_limit="4MiB")
        aimdo.offload(model, checkpoint=path if model[0].weight.is_meta else None)
        model[2].weight.mul_(1)  # which takes it out of the file
        assert torch.equal(model(x), expected)
        aimdo.configure(vram_limit=2 * MIB)
        assert torch.equal(model(x), expected)
        assert torch.equal(model(x), expected)
        assert torch.equal(aimdo.restore(model)(x), expected)

    assert sweep(card, times, empty, live) > 100


@pytest.mark.sim
@pytest.mark.no_fake_driver
@pytest.mark.parametrize("times", [1, 10**6], ids=["once", "lasting"])
@torch.no_grad()
@pytest.mark.slow
def test_any_driver_call_for_routed_experts_may_fail(card, times):
    plain = Mixture(card, layers=2, experts=4)
    cases = [inputs(plain, card, chosen) for chosen in ([1], [1, 2], [3, 1])]
    expected = [plain(*case) for case in cases]

    def live(model):
        aimdo.configure(vram_limit="4MiB")
        aimdo.offload(model)
        for case, output in zip(cases, expected, strict=True):
            assert torch.equal(model(*case), output)
        assert torch.equal(aimdo.restore(model)(*case), output)

    assert sweep(card, times, plain, live) > 60


def sweep(card, times, original, live):
    """Returns how many calls there were."""
    quiet = 0
    successes = 0
    while quiet < QUIET_ROUNDS:
        model, failures = copy.deepcopy(original), card.info().injected_failures
        card.fail(after=successes, times=times)
        # One failure must be absorbed. A lasting one may raise, but only our own error.
        with nullcontext() if times == 1 else suppress(aimdo.AimdoError):
            live(model)
        card.fail(times=0)
        assert card.context.transfers().lease_count == 0
        card.audit()
        if times > 1:
            live(model)
        card.check_clean()
        # The number of calls varies with timing, so one round without a failure is not the end.
        quiet = quiet + 1 if card.info().injected_failures == failures else 0
        successes += 1
    return successes - 1
