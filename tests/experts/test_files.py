"""Experts are page-locked where they lie in their file, and no writer of it changes a result."""

import copy
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.experts import guessing, locked_file, sending
from aimdo_core.memory.file import files_at
from support.captured_experts import Captured, allow_captures
from support.files import gives_notice, in_shell, without_notice
from support.mixtures import PROMPT, Mixture, inputs, locked_in_files, routed, uploaded_by
from support.models import save

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a writer in"),
    pytest.mark.no_fake_driver,
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),
    pytest.mark.usefixtures("no_gradients"),
]

TOKENS = [[expert, 15 - expert] for expert in range(8)]
WRITERS = {
    "overwrites": 'dd if=/dev/zero of="$0" bs=1M count=$(($(wc -c <"$0") >> 20)) conv=notrunc',
    "truncates": ': >"$0"',
}


@pytest.fixture
def path(tmp_path):
    if not gives_notice(tmp_path):
        pytest.skip("this file system grants no leases")
    return tmp_path / "m.safetensors"


def from_file(card, path, skew=8, opening=nullcontext):
    """After the pass that locks its experts."""
    model = Mixture(card)
    plain = copy.deepcopy(model).to(card.device)
    save(model.state_dict(), path, skew)
    aimdo.configure(vram_limit=8 * card.unit)
    with opening(path):
        aimdo.offload(model.to("meta"), checkpoint=path, compress=False)
    uploaded_by((plain, model), card, [[1, 3]] * 2)
    return plain, model


@pytest.mark.parametrize("skew", [0, 8, 72])
def test_tokens_and_prompts_read_the_file_and_ram_holds_no_copy(card, path, skew):
    pair = from_file(card, path, skew)
    assert uploaded_by(pair, card, [*TOKENS, PROMPT]) > 0
    assert locked_in_files(pair[1]) == 6
    assert 36 <= aimdo.stats().ram_bytes / card.unit <= 42
    aimdo.restore(pair[1])
    assert aimdo.stats(pair[1]).pinned_host_bytes == 0


def test_guesses_read_the_file_too(card, path, monkeypatch):
    monkeypatch.setattr(guessing, "STACKS_PER_SPARE", 8)
    monkeypatch.setattr(sending, "seconds_behind", lambda *_: (0.9, 1.0))
    monkeypatch.setattr(sending, "bus_bytes_per_second", lambda _: 1000)
    pair = from_file(card, path)
    uploaded_by(pair, card, TOKENS * 3)
    assert pair[1].layers[0].up._weight.model.experts.pool.guesses._spare.tags.any()
    in_shell(WRITERS["truncates"], path)
    uploaded_by(pair, card, TOKENS)


@pytest.mark.parametrize("why", ["odd offsets", "no notice", "too many runs"])
def test_file_that_does_not_suit_is_copied(card, path, monkeypatch, caplog, why):
    if why == "too many runs":
        monkeypatch.setattr(locked_file, "MOST_RUNS", 2)
    opening = without_notice if why == "no notice" else nullcontext
    pair = from_file(card, path, 6 if why == "odd offsets" else 8, opening)
    uploaded_by(pair, card, TOKENS)
    assert locked_in_files(pair[1]) == 2 * (why == "too many runs")
    assert aimdo.stats(pair[1]).pinned_host_bytes >= 36 * card.unit
    assert "not page-locked" not in caplog.text


@pytest.mark.sim
def test_file_that_the_driver_will_not_lock_is_copied(card, path):
    card.fail("lock_read_only", times=1000, code=801)
    pair = from_file(card, path)
    assert locked_in_files(pair[1]) == 0
    assert aimdo.stats(pair[1]).pinned_host_bytes >= 36 * card.unit


class WithBuffer(nn.Module):
    def __init__(self, card):
        super().__init__()
        self.register_buffer("codes", torch.randn(16, card.unit // 2048, 128))
        self.values = nn.Parameter(torch.randn_like(self.codes))

    def forward(self, ids):
        self.seen = self.codes[ids] * self.values[ids]
        return ids


def test_stack_that_is_a_buffer_gets_the_copy_that_its_pointer_needs(card, path):
    model = nn.Sequential(*(WithBuffer(card) for _ in range(3)))
    plain, ids = copy.deepcopy(model).to(card.device), torch.tensor([1, 3], device=card.device)
    aimdo.configure(vram_limit=16 * card.unit)
    aimdo.offload(model, checkpoint=save(model.state_dict(), path, 8))
    for _ in range(4):
        before = aimdo.stats(model).uploaded_bytes
        plain(model(ids))
        assert all(torch.equal(a.seen, b.seen) for a, b in zip(model, plain, strict=True))
    assert aimdo.stats(model).uploaded_bytes == before
    assert (routed(model), locked_in_files(model)) == (6, 3)


@pytest.mark.parametrize("writer", WRITERS)
def test_writer_between_passes_changes_nothing(card, path, writer):
    pair = from_file(card, path)
    in_shell(WRITERS[writer], path)
    uploaded_by(pair, card, [*TOKENS, PROMPT])
    assert locked_in_files(pair[1]) == 6  # in the copy that was made for that writer


@pytest.mark.parametrize("chosen", [[5, 9], PROMPT], ids=["token", "prompt"])
@pytest.mark.parametrize("answers", [0, 1, 2])
def test_writer_within_a_pass_changes_nothing(card, path, monkeypatch, answers, chosen):
    """It comes before the last stack asks whether it may read, or just after an answer."""
    pair, may_be_read = from_file(card, path), locked_file.LockedFile.may_be_read
    last, asked = pair[1].layers[-1].down._weight, []

    def racing(locked, *, queued=False):
        answer = may_be_read(locked, queued=queued)
        if locked is last.segment.cached.locked and last.model.calls:
            asked.append(queued)
            if len(asked) == max(answers, 1):
                in_shell(WRITERS["overwrites"], path)
                return answer if answers else may_be_read(locked, queued=queued)
        return answer

    monkeypatch.setattr(locked_file.LockedFile, "may_be_read", racing)
    uploaded_by(pair, card, [chosen] * 3)
    assert len(asked) > answers


@pytest.mark.gpu
def test_writer_waits_for_kernels_that_are_queued(card, path):
    plain, model = from_file(card, path)
    given = inputs(model, card, [6, 11])
    expected = plain(*given)
    torch.cuda._sleep(5_000_000_000)
    result = model(*given)
    assert not torch.cuda.current_stream().query()
    in_shell(WRITERS["overwrites"], path)
    assert torch.equal(result, expected)


@pytest.mark.sim
def test_writer_waits_for_the_whole_device_only_if_kernels_read_the_file(card, path):
    plain, _decoding = from_file(card, path)
    other = save(plain.state_dict(), path.with_name("other"))
    idle = aimdo.offload(Mixture(card).to("meta"), checkpoint=other)
    for each, fences in ((other, 0), (path, 1)):
        before = card.info().fences
        assert files_at(each)[0].copy_aside()
        assert card.info().fences - before == fences
    del idle


def test_graph_reads_the_file_until_a_writer_comes(card, path, monkeypatch):
    allow_captures(card, monkeypatch)
    pair = from_file(card, path)
    graph = Captured(card, *pair)
    assert graph.replay() > 0
    in_shell(WRITERS["truncates"], path)
    with pytest.raises(aimdo.CaptureError, match=r"out of date.*capture it again"):
        graph.replay()
    Captured(card, *pair).replay()
    assert locked_in_files(pair[1]) == 6


def test_replay_that_a_writer_overtakes_is_an_error_and_spoils_no_later_pass(
    card, path, monkeypatch
):
    allow_captures(card, monkeypatch)
    pair = from_file(card, path)
    graph, cache = Captured(card, *pair), pair[1].layers[0].up._weight.model.experts.pool
    with monkeypatch.context() as patches:
        patches.setattr(cache.guesses, "arrive", lambda *_: in_shell(WRITERS["overwrites"], path))
        with pytest.raises(aimdo.CheckpointError, match="written to while a graph was reading"):
            graph.replay()
    uploaded_by(pair, card, [[4, 9]] * 2)
