"""Runs a test in a process of its own, on a machine made to order; then again with each of its
workarounds taken out of the plugin, when it must fail."""

import importlib
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from aimdo_core.base.errors import AimdoError

SYSTEM = "windows" if os.name == "nt" else "linux"
# An assertion or an error of ours: unlike a crash, or a test that could not start.
PROMISE_BROKEN = 3
MUTANTS = defaultdict(list)


@dataclass(frozen=True)
class Without:
    """A workaround, and the edit that takes it out."""

    name: str
    file: str
    old: str
    new: str

    @property
    def library_name(self):
        return re.sub(r"\W+", "_", f"without {self.name}") + ".dll"


def run_logged(command, variables, folder):
    """Returns the exit code and the output."""
    # Not a pipe: Wine's own DXGI starts a desktop process, which would hold it open.
    log = folder / "log"
    with log.open("w") as file:
        result = subprocess.run(command, env=variables, stdout=file, stderr=file, timeout=120)
    return result.returncode, log.read_text(errors="replace")


def _launch(function, options, environment, folder, mutant):
    variables = os.environ | environment | {"FAKE_DRIVER_OPTIONS": json.dumps(options)}
    variables["FAKE_DRIVER_ROOT"] = str(folder)
    variables["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[1])
    if SYSTEM == "linux":
        variables["LD_PRELOAD"] = str(Path(os.environ["FAKE_DRIVER"], "kernel.so"))
    arguments = [function.__module__, function.__name__, mutant.library_name if mutant else ""]
    return run_logged([sys.executable, "-m", __name__, *arguments], variables, folder)


def scenario(*mutants, vendor=None, system=None, options=({},), **environment):
    """`options` goes into FAKE_DRIVER_OPTIONS: a dict, or a list to try. The test gets a Rig."""
    options = [options] if isinstance(options, dict) else options
    machines = list(
        product(
            [vendor] if vendor else ["cuda", "rocm"], [system] if system else ["linux", "windows"]
        )
    )
    for machine in machines:
        MUTANTS[machine] += mutants

    def decorate(function):
        # A scenario's own process does without pytest, which under Wine takes seconds to import.
        pytest = sys.modules.get("pytest")
        if not pytest:
            return function
        cases = [pytest.param(each, None, id=str(index)) for index, each in enumerate(options)]
        cases += [
            pytest.param(options[0], each, id=f"without {each.name}", marks=pytest.mark.mutant)
            for each in mutants
        ]

        @pytest.mark.fake_driver(machines=machines)
        @pytest.mark.parametrize(("chosen", "mutant"), cases)
        def test(chosen, mutant, tmp_path):
            code, log = _launch(function, chosen, environment, tmp_path, mutant)
            assert code == (PROMISE_BROKEN if mutant else 0), log

        test.body = function  # for tests/real_hip
        return test

    return decorate


def perform(rig, module, name):
    try:
        getattr(importlib.import_module(module), name)(rig)
        rig.check_no_misuse()
    except (AssertionError, AimdoError):
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
        os._exit(PROMISE_BROKEN)  # in this state, an orderly exit may crash


def main(module, name, mutant):
    if mutant:
        plugin = importlib.import_module(f"aimdo_{os.environ['AIMDO_BACKEND']}").plugin
        vars(plugin)["_library_path"] = Path(os.environ["FAKE_DRIVER"], mutant)
    from .rig import Rig

    perform(Rig(), module, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
