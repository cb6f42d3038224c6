"""The demo draws its progress bars on a terminal, and nowhere else."""

import pytest

from support.models import run_python

pytestmark = pytest.mark.tooling

# A shallow model, since only what is printed matters here.
DEMO = """if True:
    import sys
    from aimdo import _cli, _demo
    _demo.BLOCKS = 6
    if sys.argv[1] == "terminal":
        sys.stderr.isatty = lambda: True
    sys.exit(_cli.main(["demo"]))
"""


@pytest.mark.parametrize(("output", "finished_bars"), [("terminal", 2), ("pipe", 0)])
def test_progress_bars(output, finished_bars):
    result = run_python("-c", DEMO, output)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("##] 100%") == finished_bars
    assert ("[.." in result.stdout + result.stderr) == bool(finished_bars)
