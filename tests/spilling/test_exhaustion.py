"""When tensors cannot spill, torch's error says why, and the next pass is right."""

import os

import pytest
import torch

import aimdo
from support.spilling import WIDTH, Skips, on_small_card, random_input

pytestmark = pytest.mark.spills
# Either a tensor or the next weight is the first to find no room. Both errors give its size.
WHAT = (
    r"(?s)out of memory.*((allocate|Requested +:) [\d.]+ |no room on the device for .* \([\d.]+ )"
)


@pytest.fixture
def job(card):
    held = {"x": random_input(card), "model": Skips()}
    held["expected"] = on_small_card(card, held["model"], lambda model: model(held["x"]), 14)
    with torch.no_grad():
        yield lambda: torch.equal(held["model"](held["x"]), held["expected"])
    held.clear()


def test_only_weights_give_way_if_spilling_is_off(job):
    aimdo.configure(spill=False)
    with pytest.raises(torch.OutOfMemoryError, match=f"{WHAT}.*spill=False"):
        job()
    aimdo.configure(spill=None)
    assert job()


def test_variable_turns_it_off_unless_the_program_says_otherwise(job, monkeypatch):
    monkeypatch.setenv("AIMDO_SPILL", "0")
    aimdo.configure(spill=None)
    with pytest.raises(torch.OutOfMemoryError):
        job()
    aimdo.configure(spill=True)
    assert job()
    monkeypatch.setenv("AIMDO_SPILL", "off")
    with pytest.raises(aimdo.UsageError, match="AIMDO_SPILL='off'"):
        aimdo.configure(spill=None)
    with pytest.raises(TypeError, match="neither True nor False"):
        aimdo.configure(spill=0)
    monkeypatch.undo()


@pytest.mark.parametrize("units", [0, 5])
def test_limit_on_locked_ram_is_named(card, job, units):
    aimdo.configure(pinned_limit=units * card.unit)
    with pytest.raises(torch.OutOfMemoryError, match=f"{WHAT}.*RAM has no.*pinned_limit"):
        job()
    assert aimdo.stats().pinned_host_bytes <= units * card.unit
    aimdo.configure(pinned_limit=None)
    assert job()


@pytest.mark.sim
def test_driver_that_locks_no_more_ends_in_an_error(card, job):
    card.limit_locks(card.info().locked_host_bytes + 5 * card.unit)
    with pytest.raises(torch.OutOfMemoryError, match="RAM has no room"):
        job()
    card.limit_locks(0)
    assert job()


@pytest.mark.sim
def test_tensors_that_cannot_be_moved_stay_and_say_so_once(card, caplog):
    def keep(kept):
        held[:] = kept
        card.give_back()
        card.fail("upload", times=1000)

    x, model, held = random_input(card), Skips(), []
    expected = on_small_card(card, model, lambda model: model(x), 14)
    model.visit = keep
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    card.fail(times=0)
    assert aimdo.stats().spilled_bytes
    assert caplog.text.count("stay where they are") == 1


def test_tensor_larger_than_ram_is_refused(card):
    """Expandable segments ask for it a piece at a time, so its size is not known."""
    size = card.context.ram_bytes + card.context.total_bytes
    is_expandable = "expandable_segments:True" in os.getenv("PYTORCH_CUDA_ALLOC_CONF", "")
    model = aimdo.offload(Skips(1, lambda kept: kept[0].new_empty(size, dtype=torch.uint8)))
    with pytest.raises(torch.OutOfMemoryError, match="allocate" if is_expandable else "RAM has no"):
        model(torch.ones(1, WIDTH, device=card.device))
    assert card.context.spilling.figures().locked_bytes == 0


def test_programs_own_allocation_overflows_only_after_a_call_that_was_short(card, job):
    def allocate():
        with card.counting_tensors():
            return torch.ones(40 * card.unit, dtype=torch.uint8, device=card.device)

    small = aimdo.offload(Skips(1))
    assert job()
    assert allocate().all()
    small(torch.ones(1, WIDTH, device=card.device))
    with pytest.raises(RuntimeError, match="memory"):
        allocate()


@pytest.mark.gpu
@pytest.mark.graph_trees
def test_capture_that_cannot_fit_says_so(job):
    assert job()
    with pytest.raises(torch.OutOfMemoryError, match="while a graph is captured"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            job()
    assert job()


def test_report_shows_what_spilled_and_what_it_cost(job, tmp_path):
    before = aimdo.stats().stall_seconds
    assert job()
    assert aimdo.stats().stall_seconds > before
    aimdo.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "no room for all activations and caches" in page
    assert "Moved so far" in page
