"""FLUX and Wan in the ComfyUI in COMFYUI_TREE. The plain run is comfy-aimdo on the whole card."""

import os
import shutil
import sys
from itertools import pairwise
from statistics import median

from filelock import FileLock

from benchmarks.comfyui.files import write_models, write_wan, write_wan_pair
from benchmarks.comfyui.server import ALLOCATORS, TURNS, Server, add_nodes

WIDTH, LATENT_SIDE, STEPS = 3072, 128, 10
WAN_WIDTH, WAN_BLOCKS, WAN_LATENTS = 5120, 40, (21, 90, 160)  # 81 frames at 720 x 1280
PAIR_LATENTS, PAIR_JOBS = (5, 60, 104), 3  # 17 frames at 480 x 832
JOBS_TO_SETTLE = 12
STRENGTHS = (1.0, 0.5, 0.75, 0.25)
TINY_WAN_WIDTH, TINY_WAN_LATENTS = 256, (2, 4, 4)
LAUNCHERS = {
    "plain": None,
    "comfy-aimdo": None,
    "aimdo": [],
    "aimdo-raw": ["--no-compress"],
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


def _steady_seconds(samples):
    """The first two steps lay the model out."""
    return median(median(b - a for a, b in pairwise(each["times"][1:])) for each in samples)


def _digests(samples):
    """With its turn, so that one turn's latent cannot pass for another's."""
    return [f"{index} {each['digest']}" for index, each in enumerate(samples)]


def _figures(turns, samples):
    def steady(adapted):
        pairs = zip(turns, samples, strict=True)
        return _steady_seconds([each for turn, each in pairs if turn[1] == adapted])

    starts = [each["times"][0] for each in samples]
    figures = {"seconds": steady(False), "start_seconds": starts[0]}
    if turns is TURNS:
        figures |= {"again_seconds": starts[1], "switch_seconds": median(starts[3:])}
        figures |= {"lora_seconds": steady(True), "lora_start_seconds": starts[2]}
    return figures | {
        "second_step_seconds": samples[0]["times"][1] - starts[0],
        "resident_gb": samples[0]["resident_bytes"] / 1e9,
        "digests": _digests(samples),
    }


def _allocator(job):
    return {"async": "cudaMallocAsync", "native": "native"}[job.run.allocator or "async"]


def _start(job, folder, *arguments):
    if job.simulated:
        arguments += ("--cpu", "--enable-dynamic-vram") if job.run.is_ours else ("--cpu",)
    else:
        arguments += (*ALLOCATORS[_allocator(job)],)
    variables = {"MACHINE_RAM_GIB": str(job.run.ram_gib)} if job.run.ram_gib and job.timed else {}
    launcher = LAUNCHERS[job.run.offloader]
    return Server(_tree("COMFYUI_TREE"), folder, *arguments, launcher=launcher, **variables)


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


def steady(job):
    """The same job again and again. aimdo has enough of them to pack the model, if that pays."""
    count = JOBS_TO_SETTLE if job.run.is_ours and job.timed else 2

    def sample(server):
        return [server.sample("a", False, LATENT_SIDE, STEPS) for _ in range(count)]

    samples = _serve_flux(job, sample)
    figures = {"seconds": _steady_seconds(samples[-2:]), "start_seconds": samples[0]["times"][0]}
    figures["job_seconds"] = [round(each["times"][-1], 2) for each in samples]
    return figures | {"digests": sorted({each["digest"] for each in samples})}


def fp8(job):
    return _sample(job, [("fp8", False)] * 2)


def gguf(job):
    _tree("COMFYUI_GGUF_TREE")
    return _sample(job, [("q8.gguf", False)], "--bf16-unet")


def _serve(job, write, sample, *arguments):
    """The files are written while the server starts."""
    folder = job.folder / "comfyui"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            _make(folder)
        with _start(job, folder, *arguments) as server:
            write(folder)
            samples = sample(server)
    _check_set_up(job, server, samples)
    return samples


def _serve_flux(job, sample):
    def write(folder):
        write_models(folder, (WIDTH, *job.depth), "a")
        _read_into_cache(folder)

    return _serve(job, write, sample, "--bf16-unet")


def _wan_shape(job):
    return TINY_WAN_WIDTH if job.simulated else WAN_WIDTH, min(WAN_BLOCKS, sum(job.depth))


def lora(job):
    """FLUX, whose LoRA has another strength in each job."""

    def sample(server):
        return [server.sample("a", strength, LATENT_SIDE, STEPS) for strength in STRENGTHS]

    samples = _serve_flux(job, sample)
    first, *later = (each["times"][0] for each in samples)
    figures = {"seconds": _steady_seconds(samples), "digests": _digests(samples)}
    return figures | {"start_seconds": first, "strength_seconds": median(later)}


def two_models(job):
    """The same job three times, of which the last is timed. Only the first is not rounded."""
    latents = PAIR_LATENTS if job.timed else TINY_WAN_LATENTS
    samples = _serve(
        job,
        lambda folder: write_wan_pair(folder, *_wan_shape(job)),
        lambda server: [server.sample_pair(latents) for _ in range(PAIR_JOBS)],
    )
    times = [each["times"][0] for each in samples]
    figures = dict(zip(("start_seconds", "again_seconds", "seconds"), times, strict=True))
    return figures | {"digests": _digests(samples)}


def wan(job):
    """Of two steps, the first loads the model and warms up, and the second is timed."""
    [sample] = _serve(
        job,
        lambda folder: write_wan(folder, *_wan_shape(job)),
        lambda server: [
            server.sample_video("wan", WAN_LATENTS if job.timed else TINY_WAN_LATENTS, 2)
        ],
        "--bf16-unet",
    )
    first, second = sample["times"]
    figures = {"seconds": second - first, "start_seconds": first, "digests": [sample["digest"]]}
    if job.run.offloader == "plain":
        figures["activations_gb"] = sample["activation_bytes"] / 1e9
    return figures | {f"{name}_gb": sample[f"{name}_bytes"] / 1e9 for name in ("free", "resident")}
