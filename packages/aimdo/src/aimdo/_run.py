"""`aimdo run`: runs a program in this process, as `python` would, with its models offloaded."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from aimdo_core.base import main_module
from aimdo_core.base.imports import when_imported

from . import AimdoError, configure, report

MISUSE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments]"
    about = 'the most VRAM that weights may take, such as "12GiB" or "80%%"'
    parser.add_argument("--vram-limit", metavar="SIZE", help=about)
    about = 'the most RAM of its own that aimdo may hold, such as "20GiB"'
    parser.add_argument("--ram-limit", metavar="SIZE", help=about)
    about = "pack bfloat16 weights losslessly while a model does not fit"
    parser.add_argument("--compress", action="store_true", help=about)
    parser.add_argument("--report", metavar="FILE", help="write an HTML report when it ends")
    about = "run a module, as python -m does"
    parser.add_argument("-m", dest="is_module", action="store_true", help=about)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _has_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _fault_in(options: argparse.Namespace) -> str | None:
    if not options.program:
        return "name a script to run, or a module after -m"
    name = options.program[0]
    if options.is_module and not _has_module(name):
        return f"there is no module named {name!r}: check the name, or install it"
    if not options.is_module and not main_module.is_script(name):
        return f"there is no script at {name!r}: check the path, and leave out 'python'"
    if options.report and not Path(options.report).expanduser().parent.is_dir():
        return f"cannot write the report to {options.report!r}: its folder does not exist"
    return None


def _redirect(compress: bool) -> None:
    from aimdo_core.loading.redirecting import redirect

    redirect(compress)


def _write_report(path: Path) -> bool:
    try:
        report(path)
    except AimdoError as error:
        print(f"aimdo: {error}", file=sys.stderr)
        return False
    return True


def run(options: argparse.Namespace) -> int:
    if options.program[:1] == ["--"]:
        del options.program[0]
    if options.program:
        main_module.prepare(options.program, is_module=options.is_module)
    # Not before the program imports it, since it may first choose a GPU by a variable.
    when_imported("torch", lambda _: _redirect(options.compress))
    try:
        fault = _fault_in(options)
        if not fault and options.vram_limit is not None:
            configure(vram_limit=options.vram_limit)
        if not fault and options.ram_limit is not None:
            configure(ram_limit=options.ram_limit)
    except AimdoError as error:
        fault = str(error)
    if fault:
        print(f"aimdo: {fault}", file=sys.stderr)
        return MISUSE

    destination = options.report and Path(options.report).expanduser().absolute()
    try:
        main_module.run(options.program[0], is_module=options.is_module)
    finally:
        reported = not destination or _write_report(destination)
    return 0 if reported else 1
