"""Compiled code, LoRA training and video, beside the plain model. See docs/benchmarks.md."""

import argparse
import sys
from typing import NamedTuple

from benchmarks.common import harness
from benchmarks.flux.report import GB, floor_seconds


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
    seconds = {"floor": floor_seconds(ours, plain), "plain": plain["seconds"]}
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
    harness.add_depth_and_json(parser)
    options = parser.parse_args()

    runs = list(dict.fromkeys(run for name in options.cases for run in CASES[name].runs))
    shared = {"module": "benchmarks.setups.contestant", "allocator": "native"}
    jobs = [
        shared | run._asdict() | {"name": f"{run.workload}, {run.placer}", "depth": options.depth}
        for run in runs
    ]
    results = dict(zip(runs, harness.run(jobs, options.json), strict=True))
    met = [show(name, results) for name in options.cases]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
