"""Three models, four threads and random allocations, in each allocator mode at once, on one card
that a fourth program keeps taking memory from. See docs/benchmarks.md."""

import argparse
import ctypes
import random
import shlex
import sys
import threading

from benchmarks.ballast import GIB, Ballast
from benchmarks.processes import Process, ask_all
from benchmarks.report import verdict
from benchmarks.runs import ALLOCATORS

MIB = 1 << 20
PIECE_BYTES, MOST_PIECES = 128 * MIB, 16


def intrude(ballast, done):
    """Takes and frees up to 2 GiB. Returns how often it got memory."""
    chance, pieces, granted = random.Random(0), [], 0
    while not done.is_set():
        wanted = chance.randrange(MOST_PIECES + 1)
        while len(pieces) > wanted:
            ballast.call("cuMemFree_v2", pieces.pop())
        while len(pieces) < wanted and not done.wait(0.02):
            piece = ctypes.c_uint64()
            if not ballast.driver.cuMemAlloc_v2(ctypes.byref(piece), ctypes.c_size_t(PIECE_BYTES)):
                pieces.append(piece)
                granted += 1
        done.wait(chance.uniform(0, 2))
    for piece in pieces:
        ballast.call("cuMemFree_v2", piece)
    return granted


def run_round(workers, ballast, seconds):
    for worker in workers.values():
        worker.tell("run_round", seconds)
    done = threading.Event()
    threading.Timer(seconds, done.set).start()
    granted = intrude(ballast, done)
    # Each answers once it has let go of all that it can, so what is still taken has leaked.
    results = {mode: worker.hear() for mode, worker in workers.items()}
    print(f"{ballast.measure() >> 20} MiB free; the neighbour allocated {granted} times")
    for mode, result in results.items():
        print(f"  {mode:11}", result)
    return {"free_bytes": ballast.measure(), "modes": results}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=60, help="of each round")
    parser.add_argument("--card", type=int, default=16, metavar="GIB", help="0 for all of it")
    parser.add_argument("--width", type=int, default=2048, help="of the models")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    parser.add_argument("--under", default="", help="a command to run the workers under")
    options = parser.parse_args()

    command = ("benchmarks.soak.worker", options.width, options.seconds)
    under = shlex.split(options.under)
    workers = {mode: Process(*command, allocator=mode, under=under) for mode in options.allocators}
    ask_all(workers.values(), "prepare")
    ask_all(workers.values(), "run_round", 0.5)
    ballast = Ballast()
    ballast.leave(options.card * GIB)
    rounds = []
    for _ in range(options.rounds):
        rounds.append(run_round(workers, ballast, options.seconds))
        if any(each["wrong"] + each["errors"] for each in rounds[-1]["modes"].values()):
            break
    statuses = {mode: worker.finish() for mode, worker in workers.items()}

    first, last = rounds[0], rounds[-1]
    checks = [("MiB of VRAM lost", (first["free_bytes"] - last["free_bytes"]) / MIB, 64)]
    for mode, status in statuses.items():
        before, after = first["modes"][mode], last["modes"][mode]
        checks += [
            (f"{mode}: wrong outputs and errors", after["wrong"] + after["errors"], 0),
            (f"{mode}: MiB of RAM gained", after["ram_mib"] - before["ram_mib"], 64),
            (f"{mode}: exit code", abs(status), 0),
        ]
    return 0 if all([verdict(*check) for check in checks]) else 1  # noqa: C419  # prints all


if __name__ == "__main__":
    sys.exit(main())
