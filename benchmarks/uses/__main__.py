"""Checkpoints, decoding, routed experts and a whole pipeline. See docs/benchmarks.md."""

import argparse
import importlib
import sys
from pathlib import Path

import harness

CASES = ["checkpoint", "decoding", "experts", "pipeline"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()

    cases = {f"{name}.py": importlib.import_module(name) for name in options.cases}
    jobs = [
        {"script": script, "name": name, "card": card, "allocator": "native"}
        for script, case in cases.items()
        for name, card in case.JOBS.items()
    ]
    results = harness.run(jobs, options.json)
    all_met = not any(result.get("failed") for result in results)
    for script, case in cases.items():
        own = {result["name"]: result for result in results if result["script"] == script}
        print(f"\n{case.__doc__}")
        if any(result.get("failed") for result in own.values()):
            print("  failed")
            continue
        for check in case.report(own):
            all_met &= harness.verdict(*check)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
