"""Checkpoints, decoding, routed experts and a whole pipeline. See docs/benchmarks.md."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.common import harness

CASES = ["checkpoint", "decoding", "experts", "pipeline"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.uses", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()

    cases = [
        importlib.import_module(f"benchmarks.uses.{name}") for name in dict.fromkeys(options.cases)
    ]
    jobs = [
        {"module": case.__name__, "name": name, "card": card, "allocator": "native"}
        for case in cases
        for name, card in case.JOBS.items()
    ]
    results = harness.run(jobs, options.json)
    all_met = not any(result.get("failed") for result in results)
    for case in cases:
        own = {result["name"]: result for result in results if result["module"] == case.__name__}
        print(f"\n{case.__doc__}")
        if any(result.get("failed") for result in own.values()):
            print("  failed")
            continue
        for check in case.report(own):
            all_met &= harness.verdict(*check)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
