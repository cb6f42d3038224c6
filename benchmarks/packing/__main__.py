"""compress=True beside compress=False; and the cost of each fallback. See docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path

from benchmarks.common import harness

CARD = 12
JOBS = {
    "flux": {"flux plain": 0, "flux": CARD, "flux packed": CARD},
    "llama": {"llama": CARD, "llama packed": CARD},
    "kernel": {"kernel": 0},
    "fallbacks": dict.fromkeys(
        ["flux", "flux without virtual memory", "flux without hooks", "flux without page-locking"],
        CARD,
    ),
}


def checks(results):
    for family in ("flux", "llama"):
        digests = {d for name, each in results.items() if family in name for d in each["digests"]}
        if digests:
            yield f"unlike outputs of {family}", len(digests) - 1, 0
    if packed := results.get("flux packed"):
        cannot_fit = results["flux plain"]["peak_bytes"] - packed["free_bytes"]
        floor = max(results["flux plain"]["seconds"], cannot_fit / packed["bus"])
        yield "step / unpacked", packed["seconds"] / results["flux"]["seconds"], 0.85
        yield f"step / the unpacked floor, {floor:.3f} s", packed["seconds"] / floor, 1
        yield "seconds to pack", packed["offload_seconds"], 5
        added = packed["peak_ram"] - packed["ram_before"]
        yield "peak RAM / raw weights", 1 + added / packed["weight_bytes"], 1.1
    if packed := results.get("llama packed"):
        yield "token / unpacked", packed["seconds"] / results["llama"]["seconds"], round(1 / 1.5, 3)
    if kernel := results.get("kernel"):
        for shape, rate in kernel["rates"].items():
            label = f"copy, {kernel['copy'] / 1e12:.2f} TB/s / widening {shape}, {rate / 1e12:.2f}"
            yield label, kernel["copy"] / rate, round(1 / 0.6, 3)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packing", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    cards = {name: card for case in options.cases for name, card in JOBS[case].items()}
    command = {"module": "benchmarks.packing.job", "allocator": "native"}
    jobs = [command | {"name": name, "card": card} for name, card in cards.items()]
    results = {result["name"]: result for result in harness.run(jobs, options.json)}
    if any(result.get("failed") for result in results.values()):
        return 1
    for name, each in results.items():
        if each.get("weight_bytes"):
            print(
                f"{name:28}{each['seconds']:.4f} s; {each['resident_bytes'] / 1e9:.2f} GB stay and "
                f"{each['streamed_bytes'] / 1e9:.2f} move, of "
                f"{(each['weight_bytes'] - each['saved_bytes']) / 1e9:.2f}. {each['verdict']}"
            )
    return 0 if all([harness.verdict(*check) for check in checks(results)]) else 1  # noqa: C419  # prints all


if __name__ == "__main__":
    sys.exit(main())
