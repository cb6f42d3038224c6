"""Two builds of aimdo in alternating turns: the FLUX step on a 12 GiB card, and Llama-3-8B decoding
where it fits. Needs 70 GiB of VRAM and 80 GiB of RAM. See docs/benchmarks.md."""

import argparse
import json
import math
import os
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, median_low, quantiles

from benchmarks.ballast import GIB, Ballast
from benchmarks.processes import EndedError, Process, ask_all
from benchmarks.report import verdict

CARD_BYTES = 12 * GIB
TINY_CARD = "24MiB"
MOST_RATIO = 1.02
STEPS_ALONE = 6
# A process can be slower than an identical one for life, by where its memory happens to lie.
LLAMAS_PER_BUILD = 2
THREADS = "4"  # the workers share the cores while they build their models


def start_worker(kind, folder, tiny):
    paths = filter(None, [str(folder), os.getenv("PYTHONPATH")])
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1" if tiny else THREADS,
    }
    if tiny:
        variables |= {"AIMDO_BACKEND": "sim", "AIMDO_SIM_VRAM": TINY_CARD}
    return Process("benchmarks.compare.worker", kind, folder, **variables)


def alternate(seconds, take_turn):
    """Pairs of OLD's and NEW's figures. Each goes first as often, so that a drift cancels."""
    pairs, deadline = [], time.monotonic() + seconds
    while not pairs or time.monotonic() < deadline:
        for order in ((0, 1), (1, 0)):
            turns = {side: take_turn(side, len(pairs)) for side in order}
            pairs.append((turns[0], turns[1]))
    return pairs


@contextmanager
def small_card(workers, tiny):
    """Builds their models, and leaves either worker a card that holds its own context too."""
    if tiny:  # each has a simulator of its own
        ask_all(workers, "build", tiny)
        yield
        return
    ballast = Ballast()
    ask_all(workers, "build", tiny)
    context_bytes = (ballast.free_bytes - ballast.measure()) // len(workers)
    ballast.hold_all_but(CARD_BYTES - context_bytes)
    yield
    ballast.release()


def compare_flux(workers, options):
    """Only one at a time can have the small card, and handing it over takes seconds. So the many
    short pairs come afterwards, with each build limited to the memory that it got there."""

    def turn_alone(side, _):
        workers[side].ask("offload")
        figures = workers[side].ask("measure", STEPS_ALONE)
        workers[side].ask("leave_card")
        return figures

    with small_card(workers, options.tiny):
        alone = alternate(options.seconds, turn_alone)
    yield "FLUX step, each alone on the small card", alone, False
    for worker, turns in zip(workers, zip(*alone, strict=True), strict=True):
        worker.ask("offload", median_low(turn["vram_bytes"] for turn in turns))
    pairs = alternate(options.seconds, lambda side, _: workers[side].ask("measure", 1))
    yield "FLUX step, each in the memory that it got there", pairs, True


def compare_llama(workers, options):
    def take_turn(side, index):
        own = workers[side::2]
        return own[index // 2 % len(own)].ask("measure", index // (2 * len(own)))

    ask_all(workers, "build", options.tiny)
    yield "Llama token, on the whole card", alternate(options.seconds, take_turn), True


def spread(values, form):
    low, middle, high = quantiles(values, n=4, method="inclusive")
    return f"median {middle:{form}}, quartiles {low:{form}} to {high:{form}}"


def show(title, pairs, judged):
    """Returns whether the outputs are identical and, if the time is judged, NEW is fast enough."""
    print(f"\n{title}: {len(pairs)} pairs")
    for name, turns in zip(("OLD", "NEW"), zip(*pairs, strict=True), strict=True):
        held, moved = (median(t[key] for t in turns) for key in ("vram_bytes", "streamed_bytes"))
        times = spread([turn["seconds"] * 1e3 for turn in turns], ".2f")
        print(f"  {name}      {times} ms; holds {held / 1e9:.3f} GB, streams {moved / 1e9:.3f}")
    ratios = sorted(new["seconds"] / old["seconds"] for old, new in pairs)
    print(f"  NEW/OLD  {spread(ratios, '.4f')}")
    # The sign test's interval, which assumes nothing about the shape of the noise.
    if rank := max(0, math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios)))):
        print(
            f"           95% interval of the median {ratios[rank - 1]:.4f} to {ratios[-rank]:.4f}"
        )
    digests = {digest for pair in pairs for turn in pair for digest in turn["digests"]}
    identical = verdict("unlike outputs", len(digests) - 1, 0)
    return (not judged or verdict("NEW/OLD", median(ratios), MOST_RATIO)) and identical


CASES = {"flux": (compare_flux, 1), "llama": (compare_llama, LLAMAS_PER_BUILD)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    about = "a folder that holds a build, from pip install --target"
    parser.add_argument("old", type=Path, metavar="OLD", help=about)
    parser.add_argument("new", type=Path, metavar="NEW", help=about)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=30, help="of turns, for each table")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the simulator")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    folders = [options.old.resolve(), options.new.resolve()]
    for folder in folders:
        if not (folder / "aimdo").is_dir():
            parser.error(f"{folder} holds no aimdo: install one there with pip's --target")

    started, results, all_met = time.monotonic(), {}, True
    with ExitStack() as stack:
        # All start now, so that their imports overlap. A model is built only when its case is due.
        teams = {
            case: [
                stack.enter_context(start_worker(case, f, options.tiny)) for f in folders * count
            ]
            for case, (_, count) in CASES.items()
            if case in options.cases
        }
        for case, workers in teams.items():
            for title, pairs, judged in CASES[case][0](workers, options):
                all_met &= show(title, pairs, judged)
                print(f"  {time.monotonic() - started:.0f} s so far", flush=True)
                results[title] = pairs
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))
            for worker in workers:
                worker.stop()
    return 0 if all_met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EndedError as error:
        sys.exit(str(error))
