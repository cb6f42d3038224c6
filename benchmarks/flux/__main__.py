"""aimdo beside the floor and its peers, on a 23.8 GB transformer. See docs/benchmarks.md."""

import argparse
import sys

from benchmarks.common import harness
from benchmarks.common.harness import ALLOCATORS
from benchmarks.flux import report

PEERS = ["diffusers", "cache-dit", "mmgp", "comfy-aimdo"]


def plan(options):
    """Each job is a contestant, a card (0 for the whole one) and an allocator."""
    jobs = [("plain", 0, mode) for mode in dict.fromkeys(["native", *options.allocators])]
    jobs.append(("aimdo", 0, "native"))
    for index, card in enumerate(options.cards):
        jobs += [("aimdo", card, mode) for mode in (["native"] if index else options.allocators)]
    return jobs + [(peer, card, "native") for card in options.cards for peer in options.peers]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flux", description=__doc__)
    parser.add_argument("--cards", type=int, nargs="*", default=[16, 12], metavar="GIB")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    harness.add_depth_and_json(parser)
    options = parser.parse_args()

    jobs = [
        {"module": "benchmarks.flux.contestant", "name": name, "card": card, "allocator": mode}
        | {"depth": options.depth}
        for name, card, mode in plan(options)
    ]
    return 0 if report.show(harness.run(jobs, options.json)) else 1


if __name__ == "__main__":
    sys.exit(main())
