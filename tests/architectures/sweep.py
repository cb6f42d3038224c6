"""The command: checks the architectures that are asked for, and counts their outcomes."""

import argparse
import gc
import logging
import tempfile
import time
import warnings

import diffusers
import torch
import transformers

from . import workers
from .catalogue import ARCHITECTURES
from .checking import Outcome, check


def _work(name, if_it_dies):
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True  # or a plain model differs from itself
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for library in (transformers, diffusers):
        library.utils.logging.disable_progress_bar()
    result = check(name, if_it_dies)
    gc.freeze()  # or each collection walks all that the libraries have imported
    if torch.cuda.is_initialized():
        if_it_dies(result[0])
        torch.cuda.synchronize()  # after a kernel's fault this raises, and the worker is replaced
    return result


def summarise(outcomes):
    """Prints the counts, and returns the exit status."""
    for library in (transformers, diffusers):
        names = [name for name in outcomes if ARCHITECTURES[name].library == library.__name__]
        if not names:
            continue
        print(f"\n{library.__name__} {library.__version__}: {len(names)} architectures")
        for outcome in Outcome:
            found = sorted(name for name in names if outcomes[name] is outcome)
            listed = f": {' '.join(found)}" if found and outcome is not Outcome.STREAMS else ""
            print(f"{len(found):5} {outcome.value}{listed}")
    return int(bool({Outcome.DIFFERS, Outcome.FAILS} & set(outcomes.values())))


def main():
    parser = argparse.ArgumentParser(prog="python -m architectures")
    parser.add_argument("names", nargs="*", help="model types, diffusers' classes, or a library")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument(
        "--timeout", type=int, default=120, help="seconds for a plain model, and again with aimdo"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - {*ARCHITECTURES, "transformers", "diffusers"}:
        parser.error(f"neither library has {', '.join(sorted(unknown))}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = [
        name
        for name, kind in ARCHITECTURES.items()
        if not options.names or {name, kind.library} & set(options.names)
    ]
    outcomes, started = {}, time.monotonic()
    gc.freeze()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # a killed worker leaves its files
        for name, outcome, note in workers.results(
            _work,
            names,
            count=options.jobs,
            seconds=options.timeout,
            failure=Outcome.FAILS,
            method="spawn" if torch.cuda.is_initialized() else "fork",
        ):
            outcomes[name] = outcome
            seconds = time.monotonic() - started
            print(f"{seconds:6.1f} s  {name}: {outcome.value} ({note})", flush=True)
    return summarise(outcomes)
