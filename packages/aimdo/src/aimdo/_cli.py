"""The `aimdo` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from . import AimdoError, __version__
from ._run import launching


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="aimdo", description="Run PyTorch models that do not fit in VRAM."
    )
    parser.add_argument("--version", action="version", version=f"aimdo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "run a model that is larger than the memory allowed, and check its output"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--report", metavar="FILE", help="also write an HTML report of the run")
    about = "describe this machine, and test that aimdo works on each of its GPUs"
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    about = "run an unchanged program or command, offloading each model that it puts on the GPU"
    launching.add_arguments(
        commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    )
    options = parser.parse_args(arguments)

    if options.command == "run":
        return launching.launch(options)
    if options.command == "doctor":
        from . import _doctor

        return _doctor.run(as_json=options.json)
    if not find_spec("torch"):
        print("aimdo: the demo needs torch 2.8 or later: see pytorch.org", file=sys.stderr)
        return 1
    from . import _demo

    try:
        return _demo.run(options.report)
    except AimdoError as error:
        print(f"aimdo: {error}", file=sys.stderr)
        return 1
