"""Compiled code, graphs, training and video, beside the plain model. See docs/benchmarks.md."""

import argparse
import sys
from typing import NamedTuple

from benchmarks.common import harness
from benchmarks.flux.report import GB, floor_seconds
from benchmarks.setups.workloads import TOKENS_PER_STEP


class Run(NamedTuple):
    workload: str
    placer: str
    card: int


class Case(NamedTuple):
    """A step of `ours` may take `most` times the floor, the plain model's, or another run's."""

    ours: Run
    most: float
    over: str | Run

    @property
    def plain(self):
        return Run(self.ours.workload, "plain", 0)

    @property
    def runs(self):
        return [self.plain, self.ours, *[self.over] * isinstance(self.over, Run)]


CASES = {
    "blocks": Case(Run("compiled_blocks", "aimdo", 16), 1.15, "floor"),
    "packed": Case(Run("compiled_blocks", "packed", 16), 1.2, "plain"),
    "whole": Case(Run("compiled_whole", "aimdo", 16), 1.0, Run("eager", "aimdo", 16)),
    "graph": Case(Run("graph", "aimdo", 12), 1.10, "floor"),
    "tokens": Case(Run("decoding", "aimdo", 0), 1.05, "plain"),
    "tokens_graph": Case(Run("decoding_graph", "aimdo", 0), 1.02, "plain"),
    "tokens_streamed": Case(Run("decoding_graph", "aimdo", 12), 1.10, "floor"),
    "tokens_packed": Case(Run("decoding_graph", "packed", 12), 2.3, "plain"),
    "small": Case(Run("small_image", "aimdo", 0), 1.05, "plain"),
    "lora": Case(Run("lora", "aimdo", 12), 1.15, "plain"),
    "video": Case(Run("video", "aimdo", 12), 1.05, "plain"),
}


def show(name, results):
    """Returns whether aimdo met the bounds."""
    case = CASES[name]
    print(f"\n{name}, on {harness.card_name(case.ours.card)}")
    if any(results[run].get("failed") for run in case.runs):
        print("  A run failed.")
        return False
    ours, plain = results[case.ours], results[case.plain]
    passes = TOKENS_PER_STEP if case.ours.workload.startswith("decoding") else 1
    floor = passes * floor_seconds(ours, plain | {"seconds": plain["seconds"] / passes})
    seconds = {"floor": floor, "plain": plain["seconds"]}
    print(
        f"  aimdo {ours['seconds']:.3f} s and {ours['step_bytes'] / GB:.1f} GB a step, first step "
        f"{ours['start_seconds']:.1f} s; plain {seconds['plain']:.3f}, floor {seconds['floor']:.3f}"
    )
    if isinstance(case.over, Run):
        label, other = case.over.workload, results[case.over]["seconds"]
    else:
        label, other = case.over, seconds[case.over]
    unlike = len(set(ours["digests"]) - set(plain["digests"]))
    verdicts = [
        harness.verdict("outputs unlike the plain model's", unlike, 0),
        harness.verdict(f"step / {label}", ours["seconds"] / other, case.most),
    ]
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.setups", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--allocator", choices=harness.ALLOCATORS, default="native")
    harness.add_depth_and_json(parser)
    options = parser.parse_args()

    runs = list(dict.fromkeys(run for name in options.cases for run in CASES[name].runs))
    jobs = {}
    for run in runs:
        # On the whole card, the plain model and ours share a process.
        key = run if run.card else run.workload
        job = {"module": "benchmarks.setups.contestant", "placers": [], "name": run.workload}
        job |= {"allocator": options.allocator, "depth": options.depth}
        jobs.setdefault(key, job | run._asdict())["placers"].append(run.placer)
    results = {
        Run(job["workload"], placer, job["card"]): job.get(placer, job)
        for job in harness.run(list(jobs.values()), options.json)
        for placer in job["placers"]
    }
    met = [show(name, results) for name in options.cases]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
