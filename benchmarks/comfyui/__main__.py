"""ComfyUI on aimdo and on comfy-aimdo, with 23.8 GB Flux checkpoints. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path
from statistics import median

from benchmarks.comfyui.server import ALLOCATORS, TURNS, Server, write_models
from benchmarks.common import harness

LATENT_SIDE, STEPS = 128, 8


def read_into_cache(folder):
    """ComfyUI asks the system to drop what it has read, and each run should start alike."""
    buffer = bytearray(64 << 20)
    for path in folder.glob("models/diffusion_models/*"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure(tree, folder, allocator, ours):
    read_into_cache(folder)
    with Server(tree, folder, *ALLOCATORS[allocator], ours=ours) as server:
        turns = [server.sample(*turn, LATENT_SIDE, STEPS) for turn in TURNS]
        assert all((turn["ours"], turn["allocator"]) == (ours, allocator) for turn in turns)
        return {"turns": turns, "hit": server.hit_microseconds()}


def warm_up(tree):
    """Or whoever runs first would pay for reading the GPU's libraries from the disk."""
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), 3072, 1, 1)
        with Server(tree, Path(folder), ours=False) as server:
            server.sample("a", True, LATENT_SIDE, 1)


def step_seconds(turn):
    return median(after - before for before, after in pairwise(turn["times"][1:]))


def report(ours, theirs):
    pairs = list(zip(ours["turns"], theirs["turns"], strict=True))
    for (model, adapted), pair in zip(TURNS, pairs, strict=True):
        sides = (
            f"first step at {turn['times'][0]:5.2f} s, steady {step_seconds(turn):.3f} s, "
            f"{turn['resident_bytes'] / 1e9:4.1f} GB resident"
            for turn in pair
        )
        print(f"  {model + ' + LoRA' * adapted:9}", " | ".join(sides))
    yield "unlike latents", sum(a["digest"] != b["digest"] for a, b in pairs), 0
    yield "first step / comfy-aimdo's", pairs[0][0]["times"][0] / pairs[0][1]["times"][0], 1
    yield (
        "steady step / comfy-aimdo's",
        median(step_seconds(a) / step_seconds(b) for a, b in pairs),
        1,
    )
    yield "hit / comfy-aimdo's", ours["hit"] / theirs["hit"], 0.25


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comfyui", description=__doc__)
    parser.add_argument("tree", type=Path, help="a checkout of ComfyUI")
    parser.add_argument("--card", type=int, default=16, metavar="GIB")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    harness.add_depth_and_json(parser)
    options = parser.parse_args()

    ballast, results, all_met = harness.Ballast(), {}, True
    warm_up(options.tree)
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), 3072, *options.depth)
        for allocator, ours in product(options.allocators, (True, False)):
            ballast.leave(options.card * harness.GIB)
            results.setdefault(allocator, []).append(
                measure(options.tree, Path(folder), allocator, ours)
            )
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    for allocator, pair in results.items():
        print(f"\n{allocator}: aimdo | comfy-aimdo")
        for check in report(*pair):
            all_met &= harness.verdict(*check)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
