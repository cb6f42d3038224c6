"""ComfyUI on aimdo and on comfy-aimdo, with Flux checkpoints. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.comfyui.files import Files
from benchmarks.comfyui.server import ALLOCATORS, TURNS, Server, add_nodes
from benchmarks.common import harness

WIDTH, LATENT_SIDE, STEPS = 3072, 128, 10


class Case(NamedTuple):
    card: int
    turns: list
    most_steady: float  # of comfy-aimdo's time
    launcher: tuple = ()
    arguments: tuple = ("--bf16-unet",)


CASES = {
    "bf16": Case(16, TURNS, 0.8),
    "interface": Case(16, TURNS, 1.05, ("--no-engine",)),
    "packed": Case(12, TURNS[:2], 0.65, ("--compress",)),
    "fp8": Case(8, [("fp8", False)] * 2, 0.85, arguments=()),
    "gguf": Case(8, [("q8.gguf", False)], 0.8),
    "kernels": Case(8, [("q8.gguf", False)], 0.8, ("--kernels",)),
}


def write_model(folder, shape, name):
    files = Files(folder, *shape, seed=ord(name[0]))
    if name == "fp8":
        files.write_quantised(name, "float8_e4m3fn")
    elif name == "lora":
        files.write_lora(name)
    elif name.endswith(".gguf"):
        files.write_gguf(name.removesuffix(".gguf"))
    else:
        files.write_plain(name)


def write_models(folder, shape, names):
    """Leaves only those, since all of them together would fill the RAM."""
    names = {*names, "lora"}
    for path in list(folder.glob("models/*/*")):
        if (name := path.name.removesuffix(".safetensors")) in names:
            names.remove(name)
        else:
            path.unlink()
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(write_model, folder, shape), names))


def read_into_cache(folder, case):
    """ComfyUI asks the system to drop what it has read, and each run should start alike."""
    buffer, names = bytearray(64 << 20), {name.partition(".")[0] for name, _ in case.turns}
    for path in folder.glob("models/diffusion_models/*"):
        with path.open("rb", buffering=0) as file:
            while path.stem in names and file.readinto(buffer):
                pass


def measure(options, folder, ballast, case, ours):
    read_into_cache(folder, case)
    ballast.leave(case.card * harness.GIB)
    arguments = (*case.arguments, *ALLOCATORS[options.allocator])
    launcher = case.launcher if ours else None
    with Server(options.tree, folder, *arguments, launcher=launcher) as server:
        turns = [server.sample(*turn, LATENT_SIDE, STEPS) for turn in case.turns]
        turns[0]["hit_microseconds"] = server.hit_microseconds()
        if not ours:
            ballast.release()
            turns[0]["whole_card"] = server.sample(*case.turns[-1], LATENT_SIDE, STEPS)
    assert all((turn["ours"], turn["allocator"]) == (ours, options.allocator) for turn in turns)
    assert "is left to ComfyUI" not in server.log, server.log
    assert ("models on its engine" in server.log) == (ours and "--no-engine" not in launcher)
    return turns


def warm_up(tree):
    """Or whoever runs first would pay for reading the GPU's libraries from the disk."""
    with tempfile.TemporaryDirectory() as folder:
        add_nodes(Path(folder))
        write_models(Path(folder), (WIDTH, 1, 1), "a")
        with Server(tree, Path(folder), "--bf16-unet", launcher=None) as server:
            server.sample("a", True, LATENT_SIDE, 1)


def step_seconds(turn):
    """The first two steps lay the model out."""
    return median(after - before for before, after in pairwise(turn["times"][1:]))


def report(case, ours, theirs):
    pairs = list(zip(ours, theirs, strict=True))
    steady, first = {}, [a["times"][0] / b["times"][0] for a, b in pairs]
    for (model, adapted), pair in zip(case.turns, pairs, strict=True):
        sides = (
            f"first step at {turn['times'][0]:5.2f} s, steady {step_seconds(turn):.3f} s"
            for turn in pair
        )
        print(f"  {model + ' + LoRA' * adapted:9}", " | ".join(sides))
        steady.setdefault(adapted, []).append(step_seconds(pair[0]) / step_seconds(pair[1]))
    whole = theirs[0]["whole_card"]
    share = whole["resident_bytes"] / whole["model_bytes"]
    print(
        f"  comfy-aimdo, with the whole card and {share:.0%} resident: {step_seconds(whole):.3f} s"
    )
    yield "unlike latents", sum(a["digest"] != b["digest"] for a, b in pairs), 0
    for adapted, ratios in steady.items():
        yield f"steady step{' with a LoRA' * adapted}", median(ratios), case.most_steady
    if case is CASES["bf16"]:
        yield "first step", first[0], 0.5
        yield "first step after a change of model", median(first[3:]), 0.5


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comfyui", description=__doc__)
    parser.add_argument("tree", type=Path, help="a checkout of ComfyUI")
    parser.add_argument("--gguf", type=Path, metavar="TREE", help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--allocator", choices=ALLOCATORS, default="cudaMallocAsync")
    harness.add_depth_and_json(parser)
    options = parser.parse_args()
    if {"gguf", "kernels"} & set(options.cases) and not options.gguf:
        parser.error("gguf and kernels need --gguf: give that, or leave them out of --cases")

    ballast, results, theirs, all_met = harness.Ballast(), {}, {}, True
    warm_up(options.tree)
    with tempfile.TemporaryDirectory() as folder:
        add_nodes(Path(folder), options.gguf)
        for name in options.cases:
            case = CASES[name]
            write_models(Path(folder), (WIDTH, *options.depth), dict(case.turns))
            run = partial(measure, options, Path(folder), ballast, case)
            ours, work = run(ours=True), (case.card, *case.turns)
            theirs[work] = theirs.get(work) or run(ours=False)
            results[name] = [ours, theirs[work]]
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
            print(f"\n{name}, on {case.card} GiB: aimdo | comfy-aimdo, and then their ratios")
            for check in report(case, *results[name]):
                all_met &= harness.verdict(*check)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
