"""Weights that are larger than the limit, or nearly as large."""

import copy
import ctypes

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.base import errors
from support.models import MIB, plain_and_offloaded, save, stack

HEAD_BYTES, BODY_BYTES = 16 * MIB, 4 * MIB


class Decoder(nn.Module):
    def __init__(self, tied=False, layers=16):
        super().__init__()
        self.table = nn.Embedding(HEAD_BYTES // 1024, 256)
        self.body = stack(layers, MIB // 4)
        self.head = nn.Linear(256, HEAD_BYTES // 1024, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)))


@torch.no_grad()
def check(plain, model, card, passes=4):
    """Returns what the last pass sent."""
    tokens = torch.arange(3, device=card.device)
    for _ in range(passes):
        before = aimdo.stats(model).uploaded_bytes
        assert torch.equal(model(tokens), plain(tokens))
        assert aimdo.stats().vram_bytes <= card.context.limits.vram_limit
    return aimdo.stats(model).uploaded_bytes - before


@pytest.mark.parametrize("tied", [False, True], ids=["apart", "tied"])
@pytest.mark.parametrize("limit", [10 * MIB, HEAD_BYTES, HEAD_BYTES + MIB])
def test_head_crosses_the_bus_once_and_the_rest_stays(card, limit, tied):
    plain, model = plain_and_offloaded(Decoder(tied), card, limit)
    assert HEAD_BYTES <= check(plain, model, card) < HEAD_BYTES + BODY_BYTES // 16
    figures = aimdo.stats(model)
    assert (figures.resident_bytes, figures.verdict) == (BODY_BYTES, "bus")
    said = sum("reads them in RAM" in each for each in errors.warnings_given())
    assert said == (limit < HEAD_BYTES)


def test_head_that_ends_inside_a_page_leaves_the_rest_resident(card):
    model = Decoder()
    model.head = nn.Linear(256, HEAD_BYTES // 1024 + 8, bias=False)
    plain, model = plain_and_offloaded(model, card, HEAD_BYTES + 3 * MIB)
    check(plain, model, card)
    assert aimdo.stats(model).resident_bytes == BODY_BYTES


def test_head_is_copied_if_it_cannot_be_locked(card):
    aimdo.configure(pinned_limit=0)
    plain, model = plain_and_offloaded(Decoder(), card, "10MiB")
    assert check(plain, model, card) < HEAD_BYTES + BODY_BYTES // 16
    assert sum("copies them" in each for each in errors.warnings_given()) == 1


@pytest.mark.sim
def test_head_that_another_program_leaves_no_room_for(card):
    aimdo.configure(spill=False, headroom=0)
    plain, model = plain_and_offloaded(Decoder(tied=True), card, None)
    card.leave_free(10 * MIB)
    assert check(plain, model, card) < HEAD_BYTES + BODY_BYTES
    card.give_back()
    assert check(plain, model, card, passes=5) == 0


def test_limit_may_fall_below_any_weight_and_rise_again(card):
    plain, model = plain_and_offloaded(Decoder(tied=True), card, None)
    for limit in (None, "10MiB", 0, "17MiB", "40MiB", "17MiB"):
        aimdo.configure(vram_limit=limit)
        assert (check(plain, model, card, passes=5) == 0) == (limit in (None, "40MiB"))


def test_head_takes_its_home_again_when_there_is_room_beside_the_ring(card):
    plain, model = plain_and_offloaded(Decoder(layers=48), card, "17MiB")
    assert check(plain, model, card) >= HEAD_BYTES
    aimdo.configure(vram_limit="24MiB")
    assert check(plain, model, card, passes=5) < HEAD_BYTES


@torch.no_grad()
def test_table_that_turns_out_to_be_read_whole(card):
    plain, model = plain_and_offloaded(Decoder(), card, "10MiB")
    check(plain, model, card)
    assert torch.equal(model.table.weight.square(), plain.table.weight.square())
    assert torch.equal(model.table.weight.clone(), plain.table.weight)
    check(plain, model, card)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_head_in_a_file(card, tmp_path, dtype):
    plain = Decoder()
    path = save(plain.state_dict(), tmp_path / "model.safetensors")
    aimdo.configure(vram_limit="6MiB")
    model = aimdo.offload(copy.deepcopy(plain).to("meta", dtype), checkpoint=path)
    assert check(plain.to(card.device, dtype), model, card) < HEAD_BYTES + BODY_BYTES


@pytest.mark.parametrize("limit", ["10MiB", "17MiB"])
def test_head_is_trained(card, limit):
    plain, model = plain_and_offloaded(Decoder(tied=True), card, limit)
    check(plain, model, card)
    for each in (plain, model):
        optimiser = torch.optim.AdamW(each.parameters())
        for _ in range(2):
            each(torch.arange(3, device=card.device)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    check(plain, model, card, passes=2)
    assert torch.equal(model.head.weight, plain.head.weight)


@pytest.mark.sim
@torch.no_grad()
def test_write_through_its_pointer_is_kept(card):
    plain, model = plain_and_offloaded(Decoder(), card, "10MiB")
    check(plain, model, card)
    plain.head.weight[0] = 0
    model.head.register_forward_pre_hook(
        lambda layer, _: ctypes.memset(layer.weight.data_ptr(), 0, 1024) and None
    )
    check(plain, model, card, passes=2)
    assert torch.equal(aimdo.restore(model).head.weight, plain.head.weight)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.graph_trees
def test_compiled_and_captured(card, mode, untimed_kernels):
    plain, model = plain_and_offloaded(Decoder(tied=True, layers=8), card, "10MiB")
    plain.compile(mode=mode)
    model.compile(mode=mode)
    with torch.no_grad():
        for start in range(5):
            tokens = torch.arange(start, start + 3, device=card.device)
            assert torch.equal(model(tokens).clone(), plain(tokens))
    torch.compiler.reset()
