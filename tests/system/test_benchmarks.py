"""The benchmarks' runner works, its checks can fail, and the docs show what it recorded."""

import ast
import json
import shutil
from pathlib import Path

import pytest

from benchmarks import cases, report, results, runner, tables
from benchmarks.runs import Run
from support.models import run_python

pytestmark = pytest.mark.tooling

ROOT = Path(__file__).parents[2]
# The one workload that imports only torch, since a library's import takes longer than the run.
TINY_CASE = "experts.modules/aimdo/12"
# Python runs this as each process starts, the workers included.
WRONG_AIMDO = """
import aimdo

def offload(model, offload=aimdo.offload, **options):
    model.dense[0][0].bias.data[0] += 1
    return offload(model, **options)

aimdo.offload = offload
"""


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.chdir(ROOT)
    return lambda *arguments, **variables: run_python("-m", "benchmarks", *arguments, **variables)


@pytest.fixture
def results_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FILE", Path(shutil.copy(results.FILE, tmp_path)))


def outcomes(changes):
    """Made up, for a FLUX step beside one peer. 10 GB cannot fit even packed: a floor of 0.2 s."""
    usual = {"gpu": "NVIDIA X", "bus_gb_per_second": 50.0, "free_gb": 15.0, "peak_vram_gb": 30.0}
    usual |= {"packing_saves_gb": 5.0, "four_steps_seconds": 3.0}
    usual |= {"digests": ["right"], "start_seconds": 1.0, "added_ram_share": 0.0}
    usual |= {"recovered_time_ratio": 1.0, "recovered_bytes_ratio": 1.0}
    seconds = {"plain/whole": 0.195, "aimdo/12": 0.21, "aimdo-raw/12": 0.3, "mmgp/12": 0.4}
    measured = {}
    for name, value in seconds.items():
        change = changes.get(name, {})
        figures = None if change is None else usual | {"seconds": value} | change
        measured[Run.parse(f"flux.step/{name}")] = figures
    chosen = cases.select(["flux.step/aimdo/12", "flux.step/mmgp/12"], with_peers=True)
    return [report.Outcome(case, measured) for case in chosen]


def test_tiny_case_streams_and_gives_the_plain_models_bits(benchmarks, tmp_path):
    result = benchmarks("--check", TINY_CASE, "--json", tmp_path / "figures")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "outputs identical" in result.stdout
    assert json.loads((tmp_path / "figures").read_text())[TINY_CASE]["streamed_gb"] > 0


def test_one_wrong_value_fails_the_check(benchmarks, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_AIMDO)
    result = benchmarks("--check", "--jobs", "2", TINY_CASE, PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert "outputs DIFFERENT" in result.stdout, result.stdout + result.stderr


def test_simulators_timings_are_never_recorded(benchmarks):
    result = benchmarks("--record", TINY_CASE)
    assert result.returncode == 2
    assert "only full-size runs on a GPU" in result.stderr


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, True),
        ({"aimdo/12": {"seconds": 0.23}}, False),
        ({"mmgp/12": {"seconds": 0.205}}, False),
        ({"aimdo/12": {"digests": ["right", "wrong"]}}, False),
        ({"aimdo/12": {"start_seconds": None}}, False),
        ({"aimdo/12": {"four_steps_seconds": 3.5}}, False),
        ({"aimdo/12": None}, False),
        ({"plain/whole": None}, False),
        ({"mmgp/12": {"digests": ["wrong"]}}, True),
        ({"mmgp/12": None}, False),
    ],
)
def test_all_must_run_and_aimdo_must_be_right_and_within_its_bounds(changes, passes):
    assert all(report.show(outcome, check=False) for outcome in outcomes(changes)) == passes


def test_name_asks_for_ram_and_is_compared_with_a_plain_run_that_has_all():
    run = Run.parse(name := "flux.step/aimdo/4/async/ram=8/ram-limit=0.5")
    assert (run.ram_gib, run.ram_limit_gib, str(run)) == (8, 0.5, name)
    assert str(run.plain) == "flux.step/plain/whole/async"
    assert Run.parse("flux.step/mmgp/4/async/ram=8").is_peer_of(run)
    assert not Run.parse("flux.step/mmgp/4/async").is_peer_of(run)


def test_a_third_leaves_that_share_of_the_activations_beside_the_context():
    [case] = cases.select(["vae.decode/aimdo/third"], with_peers=False)
    plain = {"activations_gb": 15.0, "free_gb": 79.5}
    assert runner.card_bytes(case.run, plain, 80 * 10**9) == 5.5e9


@pytest.mark.parametrize(
    ("change", "passes"),
    [({}, True), ({"prompt_seconds": 3.1}, False), ({"seconds": 0.24}, False)],
)
def test_long_prompt_is_judged_apart_from_its_tokens(change, passes, results_copy):
    """A token reads 10 GB more than the card holds, so its floor is 0.2 s, whatever the peak."""
    [case] = cases.select(["llama.context_32k/aimdo/8"], with_peers=False)
    usual = {"gpu": "NVIDIA X", "bus_gb_per_second": 50.0, "free_gb": 8.0, "digests": ["right"]}
    usual |= {"peak_vram_gb": 25.0, "read_gb": 22.0, "packing_saves_gb": 4.0}
    measured = {
        case.run.plain: usual | {"seconds": 0.025, "prompt_seconds": 2.0},
        case.run: usual | {"seconds": 0.22, "prompt_seconds": 2.5} | change,
    }
    outcome = report.Outcome(case, measured)
    assert report.show(outcome, check=False) == passes
    if passes:
        results.record(outcome, "1234567")
        assert "| 2.50 | 2.00 | 4.55 | 40 | 1.10 |" in tables.table("contexts")


@pytest.mark.parametrize(("host_seconds", "floor"), [(0.1, 0.1), (0.02, 0.01 + 0.035)])
def test_under_generate_a_mixtures_host_and_gpu_work_at_the_same_time(host_seconds, floor):
    """Its misses would take 0.05 s as they are, and 0.035 s packed."""
    [case] = cases.select(["mixture.generate/aimdo/16"], with_peers=False)
    usual = {"bus_gb_per_second": 50.0, "peak_vram_gb": 60.0, "digests": ["right"]}
    own = {"missed_gb": 2.5, "weights_gb": 60.0, "stored_share": 1, "misses_known_ahead": False}
    plain = {"seconds": host_seconds, "gpu_seconds": 0.01, "packing_saves_gb": 18.0}
    measured = {case.run.plain: usual | plain, case.run: usual | own | {"seconds": 0.13}}
    assert report.Outcome(case, measured).figures["floor_seconds"] == pytest.approx(floor)


def test_recording_replaces_only_its_own_rows(results_copy):
    before = results.read()
    for outcome in outcomes({}):
        results.record(outcome, "1234567")
    after = results.read()
    assert list(after) == list(before)
    changed = [name for name in after if after[name] != before[name]]
    assert changed == ["flux.step/aimdo/12", "flux.step/mmgp/12"]
    # The other peers' rows are from another run now, so they are not set beside it.
    assert "| X, 12 GiB | **0.210 s** | 0.400 s (mmgp) | 0.195 s |" in tables.table("headline")


def test_wrong_run_is_not_recorded(results_copy):
    before = results.read()
    for outcome in outcomes({"aimdo/12": {"digests": ["wrong"]}, "mmgp/12": None}):
        results.record(outcome, "1234567")
    assert results.read() == before


def test_each_case_has_a_function_and_each_result_a_case_and_a_gpu():
    for run in (case.run for case in cases.CASES):
        path = ROOT / "benchmarks" / ("workloads" if run.plain else "probes") / f"{run.family}.py"
        nodes = ast.walk(ast.parse(path.read_bytes()))
        names = {getattr(node, "name", None) or getattr(node, "id", None) for node in nodes}
        assert run.workload.partition(".")[2] in names
    rows = results.read()
    assert set(rows) <= {str(case.run) for case in cases.CASES}
    assert all(row["gpu"].startswith("NVIDIA") and row["commit"] for row in rows.values())


def test_pages_have_the_tables_that_the_results_give():
    """If not, run `python -m benchmarks --tables`."""
    texts = [page.read_text("utf-8") for page in tables.PAGES]
    assert {found[2] for text in texts for found in tables.MARKED.finditer(text)} >= {
        *tables.TABLES
    }
    for text in texts:
        assert text == tables.with_tables(text)
