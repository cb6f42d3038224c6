"""Gives each run a process of its own, and as much VRAM and RAM as it asks for."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from benchmarks import control_group, page_locking
from benchmarks.ballast import GIB, Ballast
from benchmarks.processes import EndedError, Process
from benchmarks.runs import THIRD

# Imports take longer than many runs do, so they overlap. A waiting worker takes about 1 GB of RAM.
WAITING_WORKERS = 8
SHARED_OPTIONS = ("check", "simulated", "timed", "depth", "first_step", "routing", "llama_bench")
EARLY_FIGURES = ("seconds", "prompt_seconds", "first_step_seconds", "activations_gb")


def _start(run, stack, options):
    log = stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    variables = {} if options.simulated else page_locking.variables_for(run, folder)
    allocator = run.allocator or "native"
    if run.ram_limit_gib:
        variables["AIMDO_RAM_LIMIT"] = str(round(run.ram_limit_gib * GIB))
    under = ()
    if run.ram_gib and not options.check:
        under = stack.enter_context(control_group.limited_to(round(run.ram_gib * GIB)))
    worker = Process(
        "benchmarks.worker", run, allocator=allocator, under=under, stderr=log, **variables
    )
    stack.enter_context(worker).tell("load")
    return worker


def _finish(run, worker, settings):
    """Returns the figures, or None if it failed. An exit that is not clean is a failure too."""
    started = time.monotonic()
    with suppress(EndedError, BrokenPipeError):
        figures = worker.ask("measure", settings)
        if worker.finish() == 0:
            # Its report may wait for a peer, and a run may be cut short before that.
            early = [f"{name}={figures[name]:.4g}" for name in EARLY_FIGURES if name in figures]
            print(f"  ran {run} in {time.monotonic() - started:.0f} s", *early, flush=True)
            return figures
    worker.log.seek(0)
    print(f"{run} failed:\n{worker.log.read()[-3000:]}", flush=True)
    return None


def card_bytes(run, plain, whole_bytes):
    """A third is sized by the plain run's figures, with room for the context that it had. A run
    that takes turns with the plain model has room for that too."""
    if run.card_gib != THIRD:
        beside_gb = plain.get("beside_gb", 0) if plain and run.is_ours and run.card_gib else 0
        return run.card_gib * GIB + round(1e9 * beside_gb)
    return whole_bytes + round(1e9 * (plain["activations_gb"] / 3 - plain["free_gb"]))


def measure(runs, options):
    """Yields each run with its figures."""
    ballast, measured = Ballast() if options.timed else None, {}
    with tempfile.TemporaryDirectory() as folder:
        settings = {name: getattr(options, name) for name in SHARED_OPTIONS} | {"folder": folder}

        def in_turns(batch):
            with ExitStack() as stack:
                workers = [_start(run, stack, options) for run in batch]
                for worker in workers:  # so that no import disturbs a timing
                    with suppress(EndedError):
                        worker.hear()
                for run, worker in zip(batch, workers, strict=True):
                    plain = measured.get(run.plain)
                    if ballast and run.card_gib == THIRD and not plain:
                        print(f"{run} has no plain run to size its card by", flush=True)
                        yield run, None
                        continue
                    if ballast:
                        ballast.leave(card_bytes(run, plain, ballast.free_bytes))
                    if run.ram_gib and not options.check:
                        control_group.uncache(folder)
                    measured[run] = _finish(run, worker, settings)
                    yield run, measured[run]

        if options.jobs > 1:
            with ThreadPoolExecutor(options.jobs) as pool:
                for alone in pool.map(lambda run: list(in_turns([run])), runs):
                    yield from alone
        else:
            for first in range(0, len(runs), WAITING_WORKERS):
                yield from in_turns(runs[first : first + WAITING_WORKERS])
