"""Checks the options, and starts the command."""

import argparse
import os
import sys
import tempfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from aimdo_core.base.errors import UsageError
from aimdo_core.device import settings
from aimdo_core.diagnostics.report import check_replaceable

from .. import AimdoError
from . import commands, isolated, waiting
from .joining import conclude
from .shared import SITE, Run, current_run, is_under_run, say

MISUSE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (command | script.py | -m module) [arguments]"
    about = 'the most VRAM that weights may take, such as "12GiB" or "80%%"'
    parser.add_argument("--vram-limit", metavar="SIZE", help=about)
    about = 'the most RAM of its own that aimdo may hold, such as "20GiB"'
    parser.add_argument("--ram-limit", metavar="SIZE", help=about)
    about = "pack bfloat16 weights at once, or never; by default, when that pays"
    parser.add_argument("--compress", action=argparse.BooleanOptionalAction, help=about)
    parser.add_argument("--report", metavar="FILE", help="write an HTML report when it ends")
    for flag, what in {"-m": "a module", "-c": "a line of code"}.items():
        about = f"run {what}, as python {flag} does"
        parser.add_argument(flag, dest="kind", action="store_const", const=flag, help=about)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _program_in(options: argparse.Namespace) -> list[str]:
    program: list[str] = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise UsageError("name a script or a command to run, or a module after -m")
    if options.kind == "-m":
        package = program[0].partition(".")[0]  # looking any further would import it
        is_here = PathFinder.find_spec(package, [str(Path.cwd())])
        if not (package and (is_here or package in sys.modules or find_spec(package))):
            raise UsageError(
                f"there is no module named {program[0]!r}: check the name, or install it"
            )
    return [options.kind, *program] if options.kind else program


def _report_in(options: argparse.Namespace) -> str | None:
    if not options.report:
        return None
    path = Path(options.report).expanduser().absolute()
    if not path.parent.is_dir():
        raise UsageError(
            f"cannot write the report to {options.report!r}: its folder does not exist"
        )
    check_replaceable(path)
    return str(path)


def _run_for(options: argparse.Namespace) -> Run:
    """Inside another run, it adds to that one's options. With a report, it is a run of its own."""
    given = {"vram_limit": options.vram_limit, "ram_limit": options.ram_limit}
    limits = {name: value for name, value in given.items() if value is not None}
    for name, value in limits.items():
        settings.parse(name, value, name)
    claims = Path(tempfile.gettempdir(), f"aimdo-run-{os.urandom(8).hex()}")
    run = Run(os.getpid(), str(claims), limits, options.compress, _report_in(options))
    if not is_under_run():
        return run
    outer = current_run()
    if run.report and outer.owner_pid != run.owner_pid:
        outer.claim("inner run")  # which speaks for itself
    else:
        run = outer._replace(report=run.report or outer.report)
    compress = outer.compress if options.compress is None else options.compress
    return run._replace(limits=outer.limits | limits, compress=compress)


def _add_site_to_path() -> None:
    """In place of an outer run's, which may be another installation's."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.getenv("PYTHONPATH") else []
    others = [each for each in paths if Path(each).parts[-3:] != SITE.parts[-3:]]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(SITE), *others])


def _for_our_python(command: list[str]) -> list[str]:
    python = commands.split(command[1:])
    # A ._pth file beside it, as Windows' embeddable Python has, acts as -I does.
    is_always_isolated = sys.flags.ignore_environment and not commands.own_flags().has_flag("IE")
    if not (is_always_isolated or python.has_flag("IES")):
        return command
    if python.program in ([], ["-m"], ["-c"]):
        say("this Python ignores PYTHONPATH, so it runs without aimdo: name a script or a module")
        return command
    say(
        "this Python ignores PYTHONPATH or sitecustomize, so only the program's own process is "
        "sure to offload: start any other with aimdo run too"
    )
    return [command[0], *isolated.arguments_for(python)]


def _start(command: list[str], run: Run) -> int:
    if commands.is_our_python(command[0]):
        command = _for_our_python(command)
        if os.name != "nt":  # it takes our place, and concludes the run itself
            os.execv(command[0], command)
    elif commands.is_python(command[0]):
        say(
            f"{command[0]} is another environment's Python, so it runs without aimdo: install "
            "aimdo there, and use that environment's aimdo run"
        )
    return waiting.run(command, lambda: conclude(run))


def launch(options: argparse.Namespace) -> int:
    try:
        command, run = commands.resolve(_program_in(options)), _run_for(options)
    except AimdoError as error:
        say(str(error))
        return MISUSE
    run.export()
    _add_site_to_path()
    try:
        return _start(command, run)
    except OSError as error:
        say(f"cannot start {command[0]!r}: {error.strerror}. Check it, and any #! line in it")
        return MISUSE
