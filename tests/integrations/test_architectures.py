"""The sweep of every architecture runs on request. These show that its verdicts can be trusted."""

import os
import time

import pytest

import aimdo
from architectures import checking, workers
from architectures.checking import Outcome, check
from architectures.sweep import summarise


@pytest.mark.parametrize("name", ["llama", "FluxTransformer2DModel"])
def test_architecture_streams_with_equal_bits(card, name):
    outcome, note = check(name)
    assert outcome is Outcome.STREAMS, note
    assert summarise({name: outcome}) == 0


def test_one_wrong_row_of_a_weight_is_a_difference(card, monkeypatch):
    def spoil(*arguments, load=aimdo.load):
        model = load(*arguments)
        model.model.layers[1].mlp.down_proj.weight.data[0] *= 1.001
        return model

    monkeypatch.setattr(aimdo, "load", spoil)
    assert check("llama")[0] is Outcome.DIFFERS
    assert summarise({"llama": Outcome.DIFFERS}) == 1


@pytest.mark.parametrize(("limit", "outcome"), [(None, Outcome.RESIDENT), ("no", Outcome.FAILS)])
def test_neither_fitting_nor_failing_counts_as_streaming(card, monkeypatch, limit, outcome):
    monkeypatch.setattr(checking, "vram_limit_for", lambda model: limit)
    assert check("llama")[0] is outcome


@pytest.mark.tooling
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_crash_and_hang_are_blamed_on_their_stage_and_end_nothing_else():
    def work(job, if_it_dies):
        if job == "crash":
            os._exit(3)
        if_it_dies("plain")
        time.sleep(60 * (job == "hang"))
        return "fine", ""

    jobs = ["crash", "hang", "last"]
    assert list(workers.results(work, jobs, count=1, seconds=1, failure="aimdo")) == [
        ("crash", "aimdo", "its process ended with status 3"),
        ("hang", "plain", "it took over 1 s"),
        ("last", "fine", ""),
    ]
