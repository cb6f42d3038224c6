"""A driver that page-locks less than aimdo would, or locks no file."""

import copy
import os
import re
import sys
from pathlib import Path

import pytest
import torch

import aimdo
from aimdo_core.engine.model import models_on
from aimdo_core.experts import choosing, locked_copy
from support.graphs import Reader, capturing
from support.mixtures import Mixture, inputs, short_of_room, uploaded_by
from support.models import input_for, run_python, save, stack

MIB = 1 << 20
ADVICE = "raising pinned_limit cannot help"
pytestmark = pytest.mark.sim


class Streamed:
    """32 MiB of weights, of which 26 or more stream."""

    def __init__(self, card, path=None):
        self.plain = stack(32)
        model, self.x = copy.deepcopy(self.plain), input_for(self.plain, card)
        aimdo.configure(vram_limit="8MiB")
        self.model = aimdo.offload(model, checkpoint=path and save(model.state_dict(), path))

    @torch.no_grad()
    def locked_after(self, passes):
        assert all(torch.equal(self.model(self.x), self.plain(self.x)) for _ in range(passes))
        return aimdo.stats(self.model).pinned_host_bytes


@pytest.mark.parametrize("source", ["RAM", "a file", "a file that cannot be locked"])
def test_first_refusal_is_the_ceiling_and_torch_gets_a_share(card, tmp_path, caplog, source):
    card.limit_locks(16 * MIB)
    card.fail("lock_read_only", times=1000 * ("cannot" in source))
    refusals = card.info().refused_locks
    run = Streamed(card, None if source == "RAM" else tmp_path / "m.safetensors")
    assert 5 * MIB < run.locked_after(5) <= card.info().locked_host_bytes <= 8 * MIB
    assert card.info().refused_locks - refusals <= 2  # in place, and then in fresh memory
    assert [ADVICE in each for each in caplog.messages] == [True]


def test_ceiling_is_found_anew_for_another_limit(card):
    card.limit_locks(16 * MIB)
    run = Streamed(card)
    run.locked_after(3)
    card.limit_locks(0)
    aimdo.configure(pinned_limit="1GiB")
    assert run.locked_after(2) > 24 * MIB


def test_copies_of_a_file_obey_the_limit_and_go_when_nothing_streams(card, tmp_path, caplog):
    card.fail("lock_read_only", times=1000)
    run = Streamed(card, tmp_path / "m.safetensors")
    assert run.locked_after(1) < 4 * MIB  # only what is prefetched for a second pass
    assert run.locked_after(3) > 24 * MIB
    aimdo.configure(pinned_limit="12MiB")
    assert 9 * MIB < run.locked_after(0) == run.locked_after(2) <= 12 * MIB
    aimdo.configure(pinned_limit=None, vram_limit=None)
    assert run.locked_after(5) == 0
    assert not caplog.messages


def test_write_to_a_weight_that_has_a_copy_is_kept_and_ram_holds_it_once(card, tmp_path):
    card.fail("lock_read_only", times=1000)
    run = Streamed(card, tmp_path / "m.safetensors")
    locked = run.locked_after(3)
    with torch.no_grad():
        for parameter in (*run.plain.parameters(), *run.model.parameters()):
            parameter.mul_(0.5)
    assert 0.9 * locked < run.locked_after(4) < 1.1 * locked


@pytest.mark.no_fake_driver
def test_graph_that_cannot_be_locked_is_not_told_to_raise_the_limit(card):
    card.limit_locks(4 * card.unit)
    aimdo.configure(vram_limit=10 * card.unit)
    model = aimdo.offload(Reader(card))
    model()
    with capturing(card), pytest.raises(torch.OutOfMemoryError, match=ADVICE):
        model()
    assert model.shows_its_weights(model)


def test_experts_stop_at_the_first_refusal_and_leave_torch_a_share(card, caplog, monkeypatch):
    filled, fill = [], locked_copy._fill
    monkeypatch.setattr(locked_copy, "_fill", lambda *given: filled.append(fill(*given)))
    card.limit_locks(26 * MIB)  # for four of six stacks
    pair, refusals = short_of_room(Mixture(card), card), card.info().refused_locks
    uploaded_by(pair, card, [[1, 3]] * 5)
    assert 4 * MIB <= aimdo.stats(pair[1]).pinned_host_bytes <= card.info().locked_host_bytes
    assert card.info().locked_host_bytes <= 13 * MIB
    assert card.info().refused_locks - refusals <= 2
    assert len(filled) <= 5  # and the self-test's
    assert [ADVICE in each for each in caplog.messages if "experts" in each] == [True]


@pytest.fixture(params=["as the vendor prefers", "allocated"])
def expert_memory(request, card):
    """Whether it is the driver's own, as it is where the driver locks no other."""
    card.fail("lock_host", times=10**6 * (request.param == "allocated"))
    return request.param == "allocated" or os.environ["AIMDO_BACKEND"] == "rocm"


def test_experts_memory_is_the_drivers_on_hip_and_ram_holds_it_once(
    card, expert_memory, weight_form
):
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 3)
    stacks = [cached for _, cached in models_on(card.context)[0].experts._stacks()]
    stored_bytes = sum(each.source.stored_bytes for each in stacks)
    assert (card.info().allocated_host_bytes >= stored_bytes > 20 * MIB) == expert_memory
    assert all(each.source.locate().start == each.locked.host.data_ptr() for each in stacks)


@pytest.mark.parametrize("end", ["limit", "room", "restore"])
def test_experts_leave_locked_memory_with_what_was_written_there(card, expert_memory, end):
    plain, model = pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3]] * 3)
    for each in pair:
        each.layers[1].up[3].mul_(2)
    if end == "limit":
        aimdo.configure(pinned_limit=0)
    elif end == "room":
        aimdo.configure(vram_limit=None)
        uploaded_by(pair, card, [[1, 3]] * 14)
    else:
        aimdo.restore(model)
    aimdo.stats()  # which waits for what is being freed
    assert card.info().locked_host_bytes < MIB  # staging
    given = inputs(model, card, [3, 5])
    assert torch.equal(model(*given), plain(*given))


@pytest.mark.parametrize("is_right", [True, False])
def test_kernels_are_tried_on_locked_memory_at_its_address_on_the_device(
    card, caplog, monkeypatch, is_right
):
    """Which under Windows is not the host's."""
    lock_source = locked_copy.lock_source

    def lock_elsewhere(*arguments):
        locked = lock_source(*arguments)
        locked.mapped = locked.host.clone() if is_right else locked.host.bitwise_xor(1)
        locked.address = locked.mapped.data_ptr()
        return locked

    monkeypatch.setattr(choosing, "_reads_locked_memory", {})
    for module in ("choosing", "cached_stack"):
        monkeypatch.setattr(f"aimdo_core.experts.{module}.lock_source", lock_elsewhere)
    pair = short_of_room(Mixture(card), card)
    uploaded_by(pair, card, [[1, 3], [2], [5, 1], [7, 8]])
    assert (aimdo.stats(pair[1]).pinned_host_bytes >= 36 * MIB) == is_right
    assert ["cannot read page-locked RAM" in each for each in caplog.messages] == [True] * (
        not is_right
    )


def bytes_kept_from_children():
    found = re.findall(
        r"^Size: +(\d+) kB\n(?:.*\n)*?VmFlags:(.*)",
        Path("/proc/self/smaps").read_text(),
        re.MULTILINE,
    )
    return sum(1024 * int(size) for size, flags in found if "dc" in flags.split())


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_forked_worker_gets_no_copy_of_the_copies_of_a_file(card, tmp_path, kind):
    """Linux copies page-locked memory at the fork, for each of a DataLoader's workers."""
    before, path = bytes_kept_from_children(), tmp_path / "m.safetensors"
    card.fail("lock_read_only", times=1000)
    if kind == "dense":
        (run := Streamed(card, path)).locked_after(3)
        model = run.model
    else:
        aimdo.configure(vram_limit=16 * card.unit)
        plain = Mixture(card)
        model = aimdo.offload(Mixture(card).to("meta"), checkpoint=save(plain.state_dict(), path))
        uploaded_by((plain, model), card, [[1, 3]] * 3)
    assert bytes_kept_from_children() - before >= aimdo.stats(model).pinned_host_bytes > 24 * MIB


FORKING = """
import os, sys, aimdo
from support import cards, mixtures
card = cards.open_card()
card.fail("lock_host", times=10**6 * (sys.argv[1] == "allocated"))
pair = mixtures.short_of_room(mixtures.Mixture(card), card)
mixtures.uploaded_by(pair, card, [[1, 3]] * 3)
if not os.fork():
    try:
        print(pair[1].layers[0].up[1].tolist() == pair[0].layers[0].up[1].tolist(), flush=True)
    except aimdo.UsageError as error:
        print(error, flush=True)
    os._exit(0)
sys.exit(bool(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.no_fake_driver
@pytest.mark.parametrize(("memory", "seen"), [("own", "True"), ("allocated", "a forked process")])
def test_forked_worker_that_reads_a_routed_expert_does_not_crash(memory, seen):
    result = run_python("-c", FORKING, memory)
    assert (result.returncode, result.stdout.startswith(seen)) == (0, True), result
