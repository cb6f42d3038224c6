"""Published formats through aimdo.load, beside the plain model. See docs/benchmarks.md."""

import argparse
import sys
import tempfile

from benchmarks.common import harness
from benchmarks.flux.report import GB, floor_seconds

CARDS = {"bf16": 16, "gguf": 8, "fp8": 8, "nf4": 6, "mixture": 8}
QUANTISED = ("gguf", "fp8", "nf4")


def plan(formats, depth, folder):
    shared = {"allocator": "native", "folder": folder}
    writing = {"module": "benchmarks.formats.files", "name": "writing", "card": 0}
    yield shared | writing | {"formats": formats, "depth": depth}
    for name in formats:
        for placer in ("plain", "aimdo", *["diffusers"] * (name in QUANTISED)):
            card = 0 if placer == "plain" else CARDS[name]
            job = {"name": f"{name}, {placer}", "format": name, "placer": placer, "card": card}
            yield shared | job | {"module": "benchmarks.formats.contestant"}


def describe(result, plain):
    if result.get("failed"):
        return "failed"
    text = f"{result['private_bytes'] / GB:.2f} GB more private RAM"
    if "seconds" in result:
        text += (
            f", loaded at {result['load_seconds']:.2f} s, first step at "
            f"{result['start_seconds']:.2f} s, steady {result['seconds']:.3f} s, "
            f"{result['seconds'] / floor_seconds(result, plain):.2f} x the floor"
        )
    if result.get("step_bytes"):
        text += f", {result['step_bytes'] / GB:.1f} GB a step"
    return text + (", identical" if result["digests"] == plain["digests"] else ", different")


def checks(name, ours, plain):
    yield "outputs unlike the plain model's", len(set(ours["digests"]) - set(plain["digests"])), 0
    if name in QUANTISED:
        yield "step / floor", ours["seconds"] / floor_seconds(ours, plain), 1.15
    elif name == "mixture":
        yield "private RAM / weights", ours["private_bytes"] / plain["weight_bytes"], 0.05
    else:
        yield "seconds to the end of the first step", ours["start_seconds"], 2.5
        yield "GB of private RAM", ours["private_bytes"] / GB, 0.5


def show(name, results):
    """Returns whether aimdo met every bound. A peer may fail."""
    plain, ours = results["plain"], results["aimdo"]
    print(f"\n{name}, on {harness.card_name(CARDS[name])}")
    if plain.get("failed"):
        print("  The plain model did not run, so there is no floor.")
        return False
    for placer, result in results.items():
        print(f"  {placer:10} {describe(result, plain)}")
    if ours.get("failed"):
        return False
    verdicts = [harness.verdict(*check) for check in checks(name, ours, plain)]
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=CARDS, default=list(CARDS))
    harness.add_depth_and_json(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        results = harness.run(list(plan(options.formats, options.depth, folder)), options.json)
    met = [
        show(name, {each["placer"]: each for each in results if each.get("format") == name})
        for name in options.formats
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
