"""Runs aimdo beside the plain model and its peers. See docs/benchmarks.md."""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks import cases, report, results, runner, tables

# The blocks of each kind in FLUX. Other models get their sum as layers, up to their own number.
FULL_DEPTH, CHECK_DEPTH = [19, 38], [1, 2]


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="WORKLOAD/OFFLOADER/GIB, its start, or a glob")
    add("--list", action="store_true", help="print the cases and their bounds, and run nothing")
    add("--check", action="store_true", help="only compare outputs, on shallow models")
    add("--jobs", type=int, default=1, help="how many runs of --check share the GPU")
    add("--record", action="store_true", help="replace these cases' rows in results.csv")
    add("--tables", action="store_true", help="rewrite the docs' tables from results.csv")
    add("--json", type=Path, help="also write every figure to this file")
    add("--depth", type=int, nargs=2, help="FLUX's blocks of each kind, or others' layers in all")
    add("--first-step", action="store_true", help="give offloaders no step to warm up in")
    add("--routing", help="the mixture's recorded routing, which is made if the file is missing")
    add("--llama-bench", default="llama-bench", help="llama.cpp's program")
    return parser


def run_cases(chosen, options):
    """Reports and records each case as soon as it can, so that a run that is cut short counts."""
    commit = results.current_commit() if options.record else None
    runs, waiting, measured, failed = cases.runs_for(chosen, options.check), chosen, {}, []
    for run, figures in runner.measure(runs, options):
        measured[run] = figures
        if options.json:
            options.json.write_text(json.dumps({str(k): v for k, v in measured.items()}, indent=1))
        ready = [case for case in waiting if all(r in measured for r in runs if case.needs(r))]
        waiting = [case for case in waiting if case not in ready]
        for case in ready:
            outcome = report.Outcome(case, measured)
            if not report.show(outcome, options.check):
                failed.append(case.run)
            if options.record:
                results.record(outcome, commit)
    print(f"\n{len(chosen) - len(failed)} of {len(chosen)} cases passed.")
    if failed:
        print("Failed:", *failed)
    if options.simulated:
        print("This was the simulator, whose timings mean nothing.")
    return not failed


def main():
    parser = make_parser()
    options = parser.parse_args()
    options.simulated = os.getenv("AIMDO_BACKEND") == "sim"
    options.timed = not (options.check or options.simulated)
    if not (options.cases or options.list or options.tables):
        parser.error("name a case: --list shows them")
    if options.record and (not options.timed or options.depth):
        parser.error("--record takes only full-size runs on a GPU")
    if options.record and options.first_step:
        parser.error("--record takes only steps after warm-up")
    if options.jobs != 1 and not (options.check and options.jobs > 1):
        parser.error("--jobs needs --check, since a timed run needs the card to itself")
    options.depth = options.depth or (FULL_DEPTH if options.timed else CHECK_DEPTH)
    try:
        with_peers = options.list or options.timed
        chosen = cases.select(options.cases or ["*"], with_peers)
    except LookupError as error:
        parser.error(f"{error}: --list shows the cases")

    passed = True
    if options.list:
        for case in chosen:
            bounds = ", ".join(f"{name} <= {most}" for name, most in case.bounds.items())
            print(f"{case.run!s:42}{bounds}".rstrip())
    elif options.cases:
        passed = run_cases(chosen, options)
    if options.tables or options.record:
        tables.rewrite_pages()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
