"""A write that passes through no operator is kept all the same, whatever is resident."""

import copy
import ctypes
import threading

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, input_for, plain_and_offloaded, save, stack


@pytest.fixture(params=["RAM", "a checkpoint"])
def pair(request, card, tmp_path):
    model = stack(6)
    both = [copy.deepcopy(model).to(card.device)]
    path = save(model.state_dict(), tmp_path / "model") if request.param != "RAM" else None
    both.append(aimdo.offload(model.to("meta") if path else model, checkpoint=path))
    del model
    assert agree(both, card)
    yield both
    both.clear()


@torch.no_grad()
def agree(pair, card):
    """While it is resident, after an eviction, and on the host."""
    x, outcomes = input_for(pair[0], card), []
    for limit in (None, "3MiB", None):
        aimdo.configure(vram_limit=limit)
        outcomes.append(torch.equal(pair[0](x), pair[1](x)))
    return all(outcomes) and same_on_host(pair)


def same_on_host(pair):
    states = [each.state_dict().values() for each in pair]
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(*states, strict=True))


def blank(address, card, size=4096):
    """As a kernel would."""
    storage = torch._C._construct_storage_from_data_pointer(address, card.device, size)
    torch.empty(0, dtype=torch.uint8, device=card.device).set_(storage).zero_()


THROUGH_STORAGE = {
    "copy_": lambda storage: storage.copy_(torch.ones(MIB // 4).untyped_storage()),
    "a slice": lambda storage: storage[4096:8192].fill_(0),
    "a tensor": lambda storage: torch.empty(0, device=storage.device).set_(storage).neg_(),
}


@pytest.mark.parametrize("first_read", [agree, lambda pair, card: same_on_host(pair)])
@pytest.mark.parametrize("write", THROUGH_STORAGE)
def test_write_through_a_storage(card, pair, write, first_read):
    duplicate = copy.deepcopy(pair[1])
    before = duplicate[1].weight.clone()
    for model in pair:
        THROUGH_STORAGE[write](model[1].weight.untyped_storage())
    assert first_read(pair, card)
    assert agree(pair, card)
    assert torch.equal(duplicate[1].weight, before)


@torch.no_grad()
def test_storage_that_is_held_is_the_weight(card, pair):
    storages = [model[1].weight.untyped_storage() for model in pair]
    for write in THROUGH_STORAGE.values():
        assert agree(pair, card)
        for storage, model in zip(storages, pair, strict=True):
            write(storage)
            model[1].weight[-1].add_(1)
    assert agree(pair, card)
    assert storages[0][MIB - 1] == storages[1][MIB - 1]


def test_telling_weights_apart_by_their_storages_leaves_them_in_their_file(card, tmp_path):
    model = aimdo.offload(
        stack(6).to("meta"), checkpoint=save(stack(6).state_dict(), tmp_path / "m")
    )
    x, seen = input_for(model, card), []
    for _ in range(2):
        model(x)
        seen.append([layer.weight.untyped_storage().data_ptr() for layer in model])
    assert (seen[0], len(set(seen[0]))) == (seen[1], 6)
    assert aimdo.stats(model).uploaded_bytes == 6 * MIB
    assert not any(layer.weight._weight.is_in_ram for layer in model)


@torch.no_grad()
def test_write_through_the_storage_of_assigned_data(card, pair):
    held = [torch.eye(512, device=card.device) for _ in pair]
    for model, values in zip(pair, held, strict=True):
        model[1].weight.data = values
        THROUGH_STORAGE["a slice"](model[1].weight.untyped_storage())
    assert agree(pair, card)


def test_write_through_dlpack(card, pair):
    for model in pair:
        torch.from_dlpack(model[1].weight.detach()).neg_()
    assert agree(pair, card)


@pytest.mark.parametrize("on_thread", [False, True])
def test_write_through_a_pointer_between_calls(card, pair, on_thread):
    def write():
        for layer in (*pair[0], *pair[1]):
            blank(layer.weight.data_ptr(), card)

    if on_thread:
        (thread := threading.Thread(target=write)).start()
        thread.join()
        aimdo.stats()
    else:
        write()
    assert same_on_host(pair)
    assert agree(pair, card)


@pytest.mark.parametrize("limit", [None, "4MiB"])
@torch.no_grad()
def test_pointer_in_a_call_and_operators_see_each_others_writes(card, pair, limit):
    def write(layer, inputs):
        address = layer.weight.data_ptr()
        blank(address, card)
        layer.weight[:4].add_(0.01)
        layer.weight[:4].mul_(2)
        blank(address + 6144, card)

    aimdo.configure(vram_limit=limit)
    hooks = [model[at].register_forward_pre_hook(write) for model in pair for at in (1, 4)]
    assert agree(pair, card)
    for hook in hooks:
        hook.remove()
    assert agree(pair, card)


@torch.no_grad()
def test_pointer_that_is_only_read_changes_and_uploads_nothing(card, pair):
    model = pair[1]
    sources = [layer.weight._weight.source for layer in model]
    for layer in model:
        layer.register_forward_pre_hook(lambda layer, _: layer.weight.data_ptr() and None)
    model(x := input_for(model, card))
    before = aimdo.stats(model).uploaded_bytes
    assert torch.equal(model(x), pair[0](x))
    assert aimdo.stats(model).uploaded_bytes == before
    assert sources == [layer.weight._weight.source for layer in model]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_write_to_a_buffer_that_begins_in_a_later_call(card, dtype):
    class Slots(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.ones(MIB // 4, dtype=dtype))

        def forward(self, clear):
            address = self.slots.data_ptr()
            if clear:
                blank(address, card)
            return self.slots.sum()

    plain, model = plain_and_offloaded(Slots(), card)
    for clear in (False, False, True, False):
        assert model(clear) == plain(clear)
    assert torch.equal(aimdo.restore(model).slots, plain.slots.cpu())


@pytest.mark.sim
def test_pointer_to_a_weight_with_assigned_data_outlasts_that_tensor(card, pair):
    def write(layer, inputs):
        layer.weight.data = torch.eye(512)
        address = layer.weight.data_ptr()
        layer.weight.sum()
        ctypes.memset(address, 0, 4096)

    for model in pair:
        model[1].register_forward_pre_hook(write)
    assert agree(pair, card)


def test_reading_through_dlpack_changes_nothing_and_gathers_no_copies(card, pair):
    weights = [layer.weight._weight for layer in pair[1]]
    sources = [weight.source for weight in weights]
    for theirs, ours in zip(*pair, strict=True):
        assert torch.equal(torch.from_dlpack(ours.weight.detach()), theirs.weight)
        assert sum(len(weight.raw.watches) for weight in weights) == 1
    assert agree(pair, card)
    assert sources == [weight.source for weight in weights]
