"""FLUX and Wan in the ComfyUI in COMFYUI_TREE. The plain run is comfy-aimdo on the whole card."""

import os
import shutil
import sys
from itertools import pairwise
from statistics import median

from filelock import FileLock

from benchmarks.comfyui.files import write_models, write_wan
from benchmarks.comfyui.server import ALLOCATORS, TURNS, Server, add_nodes

WIDTH, LATENT_SIDE, STEPS = 3072, 128, 10
WAN_WIDTH, WAN_BLOCKS, WAN_LATENTS = 5120, 40, (21, 90, 160)  # 81 frames at 720 x 1280
TINY_WAN_WIDTH, TINY_WAN_LATENTS = 256, (2, 4, 4)
LAUNCHERS = {
    "plain": None,
    "comfy-aimdo": None,
    "aimdo": [],
    "aimdo-packed": ["--compress"],
    "aimdo-kernels": ["--kernels"],
    "aimdo-no-engine": ["--no-engine"],
}


def _tree(variable):
    return os.getenv(variable) or sys.exit(f"Name a checkout in {variable}.")


def _make(folder):
    folder.mkdir()
    add_nodes(folder, os.getenv("COMFYUI_GGUF_TREE"))


def _warm_up(tree, folder):
    """Or whoever runs first would pay for reading the GPU's libraries from the disk."""
    write_models(folder, (WIDTH, 1, 1), "a")
    with Server(tree, folder, "--bf16-unet", launcher=None) as server:
        server.sample("a", True, LATENT_SIDE, 1)
    shutil.rmtree(folder / "models")  # whose LoRA is for that shallow model


def _read_into_cache(folder):
    """ComfyUI asks the system to drop what it has read, and each run should start alike."""
    buffer = bytearray(64 << 20)
    for path in folder.glob("models/diffusion_models/*"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _figures(turns, samples):
    def steady(adapted):  # the first two steps lay the model out
        own = [each for turn, each in zip(turns, samples, strict=True) if turn[1] == adapted]
        return median(median(b - a for a, b in pairwise(each["times"][1:])) for each in own)

    starts = [each["times"][0] for each in samples]
    figures = {"seconds": steady(False), "start_seconds": starts[0]}
    if turns is TURNS:
        figures |= {"again_seconds": starts[1], "switch_seconds": median(starts[3:])}
        figures |= {"lora_seconds": steady(True), "lora_start_seconds": starts[2]}
    return figures | {
        "second_step_seconds": samples[0]["times"][1] - starts[0],
        "resident_gb": samples[0]["resident_bytes"] / 1e9,
        # With its turn, so that one turn's latent cannot pass for another's.
        "digests": [f"{index} {each['digest']}" for index, each in enumerate(samples)],
    }


def _allocator(job):
    return {"async": "cudaMallocAsync", "native": "native"}[job.run.allocator or "async"]


def _start(job, folder, *arguments):
    if job.simulated:
        arguments += ("--cpu", "--enable-dynamic-vram") if job.run.is_ours else ("--cpu",)
    else:
        arguments += (*ALLOCATORS[_allocator(job)],)
    return Server(_tree("COMFYUI_TREE"), folder, *arguments, launcher=LAUNCHERS[job.run.offloader])


def _check_set_up(job, server, samples):
    ours, allocator = job.run.is_ours, None if job.simulated else _allocator(job)
    assert all((each["ours"], each["allocator"]) == (ours, allocator) for each in samples)
    assert "is left to ComfyUI" not in server.log, server.log
    on_engine = ours and "--no-engine" not in LAUNCHERS[job.run.offloader]
    assert ("models on its engine" in server.log) == on_engine


def _sample(job, turns, *arguments):
    folder = job.folder / "comfyui"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            _make(folder)
            _warm_up(_tree("COMFYUI_TREE"), folder)
        write_models(folder, (WIDTH, *job.depth), dict(turns))
        _read_into_cache(folder)
        with _start(job, folder, *arguments) as server:
            samples = [server.sample(*turn, LATENT_SIDE, STEPS) for turn in turns]
            hit_microseconds = server.hit_microseconds()
    _check_set_up(job, server, samples)
    return _figures(turns, samples) | {"hit_microseconds": hit_microseconds}


def bf16(job):
    return _sample(job, TURNS, "--bf16-unet")


def fp8(job):
    return _sample(job, [("fp8", False)] * 2)


def gguf(job):
    _tree("COMFYUI_GGUF_TREE")
    return _sample(job, [("q8.gguf", False)], "--bf16-unet")


def wan(job):
    """Of two steps, the first loads the model and warms up, and the second is timed."""
    folder, width = job.folder / "comfyui", TINY_WAN_WIDTH if job.simulated else WAN_WIDTH
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            _make(folder)
        write_wan(folder, width, min(WAN_BLOCKS, sum(job.depth)))
        with _start(job, folder, "--bf16-unet") as server:
            sample = server.sample_video("wan", WAN_LATENTS if job.timed else TINY_WAN_LATENTS, 2)
    _check_set_up(job, server, [sample])
    first, second = sample["times"]
    figures = {"seconds": second - first, "start_seconds": first, "digests": [sample["digest"]]}
    if job.run.offloader == "plain":
        figures["activations_gb"] = sample["activation_bytes"] / 1e9
    return figures | {f"{name}_gb": sample[f"{name}_bytes"] / 1e9 for name in ("free", "resident")}
