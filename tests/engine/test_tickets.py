"""A model that fits reads its weights with no lease, and they still give way at any moment."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo_core.backend.native import HAZARD_BEGIN, HAZARD_END, HAZARD_EPOCH
from support import wait_until
from support.models import MIB, input_for, plain_and_offloaded, stack

LAYERS, ROOMY = 12, "256MiB"


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def takes_no_lease(card, model, x):
    before = card.context.transfers().leases_granted
    model(x)
    return card.context.transfers().leases_granted == before


def at_rest(card, layer_bytes=MIB, rows=4):
    plain, model = plain_and_offloaded(stack(LAYERS, layer_bytes), card, ROOMY)
    x = input_for(plain, card, rows)
    wait_until(lambda: takes_no_lease(card, model, x))
    return plain, model, x


def test_model_that_fits_comes_to_rest_again_after_pressure(card):
    plain, model, x = at_rest(card)
    aimdo.configure(vram_limit="8MiB")
    assert torch.equal(model(x), plain(x))
    assert not takes_no_lease(card, model, x)
    aimdo.configure(vram_limit=ROOMY)
    wait_until(lambda: takes_no_lease(card, model, x))
    assert torch.equal(model(x), plain(x))


def replace_data(model):
    model[7].weight.data = model[8].weight * 2


CHANGES = {
    "edit": lambda model: model[7].weight.mul_(2),
    "edit of a row": lambda model: model[7].weight.data[3].fill_(1),
    "data": replace_data,
    "parameter": lambda model: setattr(model[7], "weight", model[8].weight),
    "limit": lambda model: aimdo.configure(vram_limit="6MiB"),
    "flag": lambda model: model[7].weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_in_the_middle_of_a_pass(card, change):
    *models, x = at_rest(card)
    outputs = []
    for model in reversed(models):

        def apply(*_, model=model):
            CHANGES[change](model)

        with model[5].register_forward_hook(apply):
            outputs.append(model(x))
    assert torch.equal(*outputs)
    assert torch.equal(models[0](x), models[1](x))


def test_memory_that_is_handed_over_in_a_pass_is_what_later_layers_read(card):
    plain, model, x = at_rest(card)
    kept = []

    def write(*_):
        kept.append(model[7].weight._weight.hand_over())
        kept[0].fill_(0)

    plain[7].weight.zero_()
    model[5].register_forward_hook(write)
    assert torch.equal(model(x), plain(x))


def test_write_reaches_the_model_only_through_a_state_dict_from_after_offloading(card):
    original = stack(LAYERS)
    alias, x = original[7].weight.detach(), input_for(original, card)
    plain, model = plain_and_offloaded(original, card, ROOMY)
    wait_until(lambda: takes_no_lease(card, model, x))
    alias.mul_(2)
    assert torch.equal(model(x), plain(x))
    model.state_dict()["7.weight"].mul_(2), plain[7].weight.mul_(2)
    assert torch.equal(model(x), plain(x))


def test_only_the_weight_that_is_being_read_stays(card):
    plain, model, x = at_rest(card, 4 * MIB)
    words, weight = card.library.hazard, model[9].weight._weight
    vbar = weight.model.placement.vbar
    words[HAZARD_BEGIN], words[HAZARD_END] = model[9].weight._ticket[2:4]
    try:
        vbar.set_watermark(0)
        assert vbar.describe().resident_bytes in (4 * MIB, 6 * MIB)
    finally:
        words[HAZARD_END] = 0
    card.context.poll()
    assert vbar.describe().resident_bytes == 0
    assert torch.equal(model(x), plain(x))


def test_home_that_is_being_read_goes_to_no_successor(card):
    plain, model, x = at_rest(card)
    words, home = card.library.hazard, model[9].weight._ticket[2:4]
    words[HAZARD_BEGIN], words[HAZARD_END] = home
    try:
        for each in (plain, model):
            each[9].weight = torch.nn.Parameter(each[9].weight * 2)
        gc.collect()
        aimdo.offload(model)
        lease = model[9].weight._weight.try_lease()
        lease.release()
        assert not home[0] <= lease.address < home[1]
    finally:
        words[HAZARD_END] = 0
    assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize("readers", [1, 2])
def test_another_thread_evicts_at_any_moment(card, readers):
    plain, model, x = at_rest(card, 4 * MIB, rows=64)
    expected, done = plain(x), threading.Event()

    @torch.no_grad()
    def read():
        while not done.is_set():
            assert torch.equal(model(x), expected)

    def is_at_rest():
        is_valid = model[0].weight._ticket[1] == card.library.hazard[HAZARD_EPOCH]
        return is_valid or any(each.done() for each in running)

    with ThreadPoolExecutor(readers) as pool:
        running = [pool.submit(read) for _ in range(readers)]
        try:
            for _ in range(5):
                wait_until(is_at_rest)
                aimdo.configure(vram_limit="16MiB")
                aimdo.configure(vram_limit=ROOMY)
        finally:
            done.set()
    for each in running:
        each.result()
