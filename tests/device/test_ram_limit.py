"""One budget bounds all of aimdo's own RAM, and what is only a copy gives way."""

import copy
import threading

import pytest
import torch

import aimdo
from aimdo_core.engine import forms
from aimdo_core.spilling import spiller
from support import wait_until
from support.mixtures import Mixture, uploaded_by
from support.models import MIB, Runner, save, stack
from support.spilling import Skips, on_small_card, random_input

pytestmark = pytest.mark.usefixtures("no_gradients")


class FromFile:
    """16 MiB of weights on a card of 8, each of whose steps is checked."""

    def __init__(self, card, folder, **options):
        model = stack(32).bfloat16()
        path = save(model.state_dict(), folder / f"{id(self)}.safetensors")
        self.x = torch.randn(4, 512, device=card.device).bfloat16()
        self.expected = copy.deepcopy(model).to(card.device)(self.x)
        aimdo.configure(vram_limit="8MiB")
        self.model = aimdo.offload(model.to("meta"), checkpoint=path, **options)

    def step(self, count=1):
        """Returns the most RAM that was held after any."""
        held = []
        for _ in range(count):
            assert torch.equal(self.model(self.x), self.expected)
            held.append(aimdo.stats().ram_bytes)
        return max(held)

    @property
    def saved_bytes(self):
        return aimdo.stats(self.model).saved_bytes


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(forms, "PATIENCE_SECONDS_PER_BYTE", 0)
    monkeypatch.setattr(forms, "MAX_DOUBLINGS", 0)


@pytest.mark.parametrize("compress", [False, True], ids=["locked", "packed"])
def test_copies_follow_the_limit_down_and_up(card, tmp_path, compress):
    run = FromFile(card, tmp_path, compress=compress)
    assert run.step(3) > 8 * MIB
    for limit in (4 * MIB, 0):
        aimdo.configure(ram_limit=limit)
        assert limit - MIB <= aimdo.stats().ram_bytes <= limit
        assert run.step(5) <= limit
    assert run.saved_bytes == 0
    aimdo.configure(ram_limit=None)
    assert run.step(6) > 8 * MIB
    assert (run.saved_bytes > 4 * MIB) == compress


def test_variable_lets_only_so_much_be_packed(card, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("AIMDO_RAM_LIMIT", "6MiB")
    run = FromFile(card, tmp_path, compress=True)
    assert run.step(8) <= 6 * MIB
    assert 1.5 * MIB < run.saved_bytes < 3 * MIB
    assert caplog.text.count("too little RAM") == 1
    monkeypatch.undo()


def test_idle_model_gives_back_first(card, tmp_path):
    idle, busy = (FromFile(card, tmp_path, compress=True) for _ in range(2))
    idle.step()
    busy.step()
    saved_bytes = busy.saved_bytes
    aimdo.configure(ram_limit="16MiB")
    assert idle.saved_bytes < saved_bytes / 2 < saved_bytes == busy.saved_bytes


def test_copies_may_go_in_the_middle_of_a_pass(card, tmp_path):
    run = FromFile(card, tmp_path, compress=True)
    run.step(2)

    def take_all(*_):
        thread = threading.Thread(target=aimdo.configure, kwargs={"ram_limit": 0})
        thread.start()
        thread.join()

    run.model[16].register_forward_pre_hook(take_all)
    assert run.step(2) == run.saved_bytes == 0


def test_weights_that_were_in_ram_are_the_programs(card):
    aimdo.configure(vram_limit="8MiB", ram_limit="1MiB")
    run = Runner(card)
    run.step(3)
    assert run.stats.ram_bytes <= MIB < 8 * MIB < run.stats.pinned_host_bytes


def test_experts_leave_their_copy_for_their_file_and_return(card, tmp_path):
    model = Mixture(card)
    path, plain = save(model.state_dict(), tmp_path / "m.safetensors"), copy.deepcopy(model)
    aimdo.configure(vram_limit=16 * card.unit)
    pair = plain.to(card.device), aimdo.offload(model.to("meta"), checkpoint=path)
    for limit, least in ((None, 36), (20, 10), (None, 36)):
        aimdo.configure(ram_limit=limit and limit * card.unit)
        uploaded_by(pair, card, [[1, 3], [2, 5], [7]])
        assert least <= aimdo.stats().ram_bytes / card.unit <= (limit or 40)


def test_experts_return_once_the_system_has_ram_again(card, tmp_path, monkeypatch):
    model = Mixture(card)
    path, plain = save(model.state_dict(), tmp_path / "m.safetensors"), copy.deepcopy(model)
    aimdo.configure(vram_limit=16 * card.unit)
    pair = plain.to(card.device), aimdo.offload(model.to("meta"), checkpoint=path)
    with monkeypatch.context() as patch:
        patch.setattr(card.library, "aimdo_ram_room_for_copies", lambda: 0)
        uploaded_by(pair, card, [[1, 3]] * 3)
        assert aimdo.stats().ram_bytes < 4 * card.unit
    uploaded_by(pair, card, [[1, 3]])
    assert aimdo.stats().ram_bytes >= 36 * card.unit


@pytest.mark.spills
def test_tensors_take_the_room_of_copies_and_no_more_than_the_limit(card, tmp_path):
    packed = FromFile(card, tmp_path, compress=True)
    aimdo.configure(vram_limit=None)
    x, model = random_input(card), Skips()
    expected = on_small_card(card, model, lambda model: model(x), 14)
    assert torch.equal(model(x), expected)
    limit, saved_bytes = card.context.spilled().locked_bytes + 4 * MIB, packed.saved_bytes
    card.context.spilling.rest()
    aimdo.configure(ram_limit=limit)
    assert packed.saved_bytes == saved_bytes
    assert torch.equal(model(x), expected)
    assert packed.saved_bytes < saved_bytes
    assert aimdo.stats().ram_bytes <= limit
    aimdo.configure(ram_limit=card.unit)
    assert aimdo.stats().ram_bytes <= card.unit
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)RAM has no room.*ram_limit"):
        model(x)


@pytest.mark.spills
def test_idle_blocks_go_while_others_are_in_use(card, monkeypatch):
    """As a prompt's do while tokens follow."""
    x, model = random_input(card), Skips()
    on_small_card(card, model, lambda model: None, 14)
    model(x)
    spilling = card.context.spilling
    assert spilling.figures().locked_bytes > 8 * card.unit
    monkeypatch.setattr(spilling, "_needed_at", float("inf"))
    monkeypatch.setattr(spiller, "LINGER_SECONDS", 0.05)
    wait_until(lambda: aimdo.stats().ram_bytes < card.unit, 5)
