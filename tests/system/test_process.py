"""Whole processes: the demo, start-up and exit."""

import os
import re

import pytest

from support.models import run_python

RUNNING_MODEL = """if True:
    import os, sys, aimdo
    from support import cards, models
    aimdo.configure(vram_limit="8MiB")
    run = models.Runner(cards.open_card())
    run.step(3)
    vbar = aimdo.VBAR("4MiB")
    vbar.fault(0, 1)
"""


def test_demo(tmp_path):
    backend = os.environ["AIMDO_BACKEND"] if os.getenv("FAKE_DRIVER") else None
    result = run_python("-m", "aimdo", "demo", "--report", tmp_path / "r", AIMDO_BACKEND=backend)
    assert "0.up.weight" in (tmp_path / "r").read_text(encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert "Output:   bit-identical" in result.stdout
    assert re.search(r"Streamed: [1-9][\d.]+ MiB", result.stdout)


@pytest.mark.no_fake_driver
def test_demo_reports_a_bad_setting_without_a_traceback():
    result = run_python("-m", "aimdo", "demo", AIMDO_HEADROOM="plenty")
    assert result.returncode == 1
    assert "aimdo: AIMDO_HEADROOM='plenty' is not a size" in result.stderr
    assert "Traceback" not in result.stderr


def test_exit_with_live_models_is_silent():
    result = run_python("-c", RUNNING_MODEL)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.sim(machines=[(name, "linux") for name in ("sim", "cuda", "rocm")])
def test_forked_child_exits_and_leaves_the_parent_working():
    script = f"""{RUNNING_MODEL}
    if not os.fork():
        del run, vbar
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), run.step() > 0)
    """
    assert run_python("-c", script).stdout == "7 True\n"


@pytest.mark.sim
@pytest.mark.no_fake_driver
def test_simulator_takes_its_size_from_the_environment():
    script = """if True:
        import aimdo
        from support import cards, models
        run = models.Runner(cards.open_card(), 48)
        print(run.step(3) > 0, 28 << 20 <= aimdo.stats().vram_bytes <= 31 << 20)
    """
    assert run_python("-c", script, AIMDO_SIM_VRAM="32MiB").stdout == "True True\n"
