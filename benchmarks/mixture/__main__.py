"""A 61 GB mixture of experts on small cards, with real routing. See docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import harness
from benchmarks.mixture.routing import MOST_MISSES

GB = 1e9
# Times the floor.
BOUNDS = {"graph": 1.25, "generate()": 1.25, "prompt": 1.15}
LEAST_BUS_SHARE = 0.85


class Run(NamedTuple):
    placer: str
    card: int
    int8: bool = False

    @property
    def plain(self):
        return Run("plain", 0, self.int8)


CASES = {
    "16": Run("aimdo", 16),
    "24": Run("aimdo", 24),
    "packed": Run("packed", 16),
    "int8": Run("aimdo", 16, int8=True),
    "device_map": Run("accelerate", 16),
    "llama.cpp": Run("llama_cpp", 16),
}
PEERS = ("accelerate", "llama_cpp")


def show(name, ours, plain, bus):
    """Returns whether it met the bounds. Only bfloat16 has any for its speed."""
    run = CASES[name]
    print(f"\n{name}, on {harness.card_name(run.card)}")
    if ours.get("failed") or plain.get("failed"):
        print("  A run failed.")
        return False
    if run.placer in PEERS:
        print(f"  generate(): {1 / ours['generate()']['seconds']:.2f} tokens/s")
        if "prompt" in ours:
            print(f"  prompt: {ours['prompt']['seconds']:.4f} s")
        return True
    ways, bounds = [way for way in BOUNDS if way in ours], {}
    for way in ways:
        seconds, missed_bytes = ours[way]["seconds"], ours[way]["missed_bytes"]
        # A prompt's misses are known ahead, so they can cross while it computes.
        floor = (max if way == "prompt" else sum)((plain[way]["seconds"], missed_bytes / bus))
        rate = f"{1 / seconds:.1f} tokens/s, {missed_bytes / ours['token_bytes']:.1%} missed"
        print(
            f"  {way}: {seconds:.4f} s and {missed_bytes / GB:.2f} GB; plain "
            f"{plain[way]['seconds']:.4f}, floor {floor:.4f}" + f"; {rate}" * (way != "prompt")
        )
        bounds[f"{way} / floor"] = (seconds / floor, BOUNDS[way])
    simple, graph = ours["simple"], ours["graph"]
    print(f"  With room for {ours['room']}:", *(f"{k} misses {v:.1%}." for k, v in simple.items()))
    simple_bytes = max(1, min(simple.values()) * ours["token_bytes"])
    bounds["misses / a simple cache's"] = (graph["missed_bytes"] / simple_bytes, MOST_MISSES)
    # All the time that is added is put down to the misses, so their true rate is no lower.
    added = graph["seconds"] - plain["graph"]["seconds"]
    slowness = added * bus / max(1, graph["missed_bytes"])
    bounds["bus's rate / the misses'"] = (slowness, round(1 / LEAST_BUS_SHARE, 3))
    bounds = bounds if run.placer == "aimdo" and not run.int8 else {}
    unlike = sum(ours[way]["digest"] != plain[way]["digest"] for way in ways)
    bounds["outputs unlike the plain model's"] = (unlike, 0)
    verdicts = [harness.verdict(label, *bound) for label, bound in bounds.items()]
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixture", description=__doc__)
    parser.add_argument("routing", help="a file from python -m benchmarks.mixture.record")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--allocator", choices=harness.ALLOCATORS, default="native")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()

    cases = {name: CASES[name] for name in options.cases}
    runs = list(dict.fromkeys(each for run in cases.values() for each in (run.plain, run)))
    common = {
        name: getattr(options, name) for name in ("routing", "layers", "allocator", "llama_bench")
    }
    jobs = [common | run._asdict() | {"name": run.placer + " int8" * run.int8} for run in runs]
    for job in jobs:
        module = "llama_cpp" if job["placer"] == "llama_cpp" else "contestant"
        job["module"] = f"benchmarks.mixture.{module}"
    results = dict(zip(runs, harness.run(jobs, options.json), strict=True))
    # One slow sample of the bus would flatter its case.
    bus = max(each.get("bus", 0) for each in results.values())
    met = [show(name, results[run], results[run.plain], bus) for name, run in cases.items()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
