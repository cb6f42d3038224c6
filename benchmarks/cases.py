"""Every case, as a row. To add one, write its function in workloads/ and its row here."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from benchmarks.runs import Run


class Case(NamedTuple):
    """A bound is the most that a figure may be. It names the figure, or its ratio to the same one
    of the `floor`, the `plain` model, the fastest `peer` that ran, or the `baseline` run."""

    run: Run
    bounds: dict
    baseline: Run | None

    def needs(self, run):
        return run in (self.run, self.run.plain, self.baseline) or run.is_peer_of(self.run)


def case(name, bounds=None, baseline=None):
    return Case(Run.parse(name), bounds or {}, baseline and Run.parse(baseline))


STARTS = {"start_seconds": 3, "added_ram_share": 0.05}
FITS = STARTS | {"seconds/plain": 1.03, "later_uploads_gb": 0, "pinned_mib": 64}  # for staging
STREAMS = STARTS | {"seconds/floor": 1.10, "seconds/peer": 1}
STREAMS |= {"recovered_time_ratio": 1.03, "recovered_bytes_ratio": 1.03}
PAYS = STREAMS | {"seconds/plain": 1.10}
PACKS = {"seconds/baseline": 0.85, "place_seconds": 5, "added_ram_share": 0.1}
SHORT_JOB = {"four_steps_seconds/baseline": 1.05}  # which varies that much from run to run
FROM_FILE = {"seconds/baseline": 1.03, "start_seconds": 1.5, "private_ram_gb": 1}
FROM_DISK = {"read_over_nowhere": 1.15, "disks_over_steps_rate": 1.176, "start_read_gb": 16}
LITTLE_RAM = {"private_over_file": 0.05, "peak_over_file": 0.25}
IN_PLACE = {"placed_ram_share": 0.05, "private_ram_gb": 1, "seconds/baseline": 1.10}
SAVES = {"save_peak_over_shard": 1.05, "save_kept_ram_gb": 0.1, "uploaded_again_gb": 0.25}
KEEPS_PACE, NO_SLOWER = {"seconds/baseline": 1.05}, {"seconds/baseline": 1}
DECODES = {"seconds/plain": 1.176, "seconds/peer": 1, "embedding_share_moved": 0.1}
MISSES = {"misses_over_simple": 1.1}
ROUTES = MISSES | {"seconds/floor": 1.25, "bus_over_misses_rate": 1.176}
SCALES = {"set_up_growth": 1.25, "pass_growth": 1.25}
IN_COMFYUI = {"seconds/baseline": 0.8, "lora_seconds/baseline": 0.8}
IN_COMFYUI |= {"start_seconds/baseline": 0.5, "switch_seconds/baseline": 0.5}
FASTER = {"seconds/baseline": 0.8}
NEW_STRENGTH = FASTER | {"strength_seconds/baseline": 1}
KEEPS_UP = {"seconds/baseline": 1.05, "lora_seconds/baseline": 1.05}
LONG_PROMPT = {"prompt_seconds/plain": 1.5, "seconds/floor": 1.15, "seconds/peer": 1}
HELD_ONCE = {"ram_over_off_card": 1.1}
FLUX_PEERS = ("comfy-aimdo", "mmgp", "cache-dit", "diffusers-group")

CASES = [
    case("flux.step/aimdo/whole", FITS),
    case("flux.step/aimdo/16", STREAMS),
    case("flux.step/aimdo/12", PAYS | SHORT_JOB, "flux.step/aimdo-raw/12"),
    case("flux.step/aimdo/6", {"seconds/floor": 1.15}),
    *(case(f"flux.step/{peer}/{card}") for card in (16, 12) for peer in FLUX_PEERS),
    case("flux.step/aimdo/16/async", STREAMS, "flux.step/aimdo/16"),
    case("flux.step/aimdo/16/expandable", STREAMS, "flux.step/aimdo/16"),
    case("flux.step/aimdo-raw/12"),
    case("flux.step/aimdo-packed/12", PACKS, "flux.step/aimdo-raw/12"),
    case("flux.step/aimdo-no-virtual-memory/12", {}, "flux.step/aimdo/12"),
    case("flux.step/aimdo-no-hooks/12", {}, "flux.step/aimdo/12"),
    case("flux.step/aimdo-no-pinning/12", {}, "flux.step/aimdo/12"),
    case("flux.small/aimdo/whole", {"seconds/plain": 1.05}),
    case("flux.compiled_blocks/aimdo/16", {"seconds/plain": 1.10}),
    case("flux.compiled/aimdo/16", {"seconds/baseline": 1}, "flux.step/aimdo/16"),
    case("flux.graph/aimdo/12", {"seconds/floor": 1.10}),
    case("flux.lora/aimdo/12", {"seconds/plain": 1.10}),
    case("flux.lora_all_saved/aimdo/12", {"seconds/floor": 1.25}),
    case("training.llama_3b/aimdo/whole", {"seconds/plain": 1.05}),
    case("training.llama_3b/aimdo/16", {"seconds/peer": 1}),
    case("training.llama_3b/torchao/16"),
    case("training.llama_3b/aimdo/12", HELD_ONCE | {"seconds/plain": 2.5}),
    case("training.llama_3b_x8/aimdo/12", HELD_ONCE | {"seconds/plain": 1.3}),
    case("training.llama_8b_x8/aimdo/16", HELD_ONCE | {"seconds/floor": 1.2}),
    case("video.step/aimdo/12", {"seconds/plain": 1.05}),
    case("video.frames_81/aimdo/8", {"seconds/plain": 1.2}),
    case("video.frames_161/aimdo/8", {"seconds/plain": 1.5}),
    case("vae.decode/aimdo/third"),
    case("pipeline.prompt/aimdo/16", {"seconds/peer": 1}),
    case("pipeline.prompt/diffusers-group/16"),
    case("pipeline.prompt/diffusers-model/16"),
    case("formats.checkpoint/aimdo/16", FROM_FILE, "flux.step/aimdo/16"),
    case("formats.checkpoint/aimdo-no-lease/16", {}, "flux.step/aimdo/16"),
    case("formats.checkpoint/aimdo-staged/16", {}, "flux.step/aimdo/16"),
    case("formats.checkpoint/aimdo-no-file-locks/16", KEEPS_PACE, "formats.checkpoint/aimdo/16"),
    case("formats.checkpoint/aimdo-1gib-locks/16", NO_SLOWER, "formats.checkpoint/aimdo-staged/16"),
    case("formats.bf16/aimdo/16", {"start_seconds": 2.5, "private_ram_gb": 0.5}),
    case("formats.gguf/aimdo/8", {"seconds/floor": 1.15}),
    case("formats.gguf/diffusers-group/8"),
    case("formats.fp8/aimdo/8", {"seconds/floor": 1.15}),
    case("formats.fp8/diffusers-group/8"),
    case("formats.nf4/aimdo/6", {"seconds/floor": 1.15}),
    case("formats.nf4/diffusers-group/6"),
    case("formats.mixture/aimdo/8", IN_PLACE, "formats.mixture/aimdo-no-file-locks/8"),
    case("formats.mixture/aimdo-no-file-locks/8"),
    case("derived.float32/aimdo/8"),
    case("derived.float32/aimdo/8/ram-limit=0.25", LITTLE_RAM),
    case("derived.gguf/aimdo/8/ram-limit=0.25", LITTLE_RAM | {"streamed_gb": 0}),
    case("saving.pretrained/aimdo/16", SAVES),
    case("disk.flux_12gb/aimdo/4/ram=8", FROM_DISK),
    case("kernels.q4_k/aimdo-kernels/whole", {"seconds/plain": 0.7}),
    case("llama.generate/aimdo/whole", {"seconds/plain": 1.10}),
    case("llama.generate/aimdo/12", DECODES),
    case("llama.drafted/aimdo/8", {"over_one_token": 1.1}),
    case("llama.generate/accelerate/12"),
    case("llama.long_context/aimdo/12"),
    case("llama.context_32k/aimdo/8", LONG_PROMPT),
    case("llama.context_32k/offloaded-cache/8"),
    case("llama.context_64k/aimdo/8"),
    case("llama.context_64k/offloaded-cache/8"),
    case("llama.step/aimdo/whole", {"seconds/plain": 1.05}),
    case("llama.graph/aimdo/whole", {"seconds/plain": 1.02}),
    case("llama.graph/aimdo/12", {"seconds/plain": 2.3}),
    case("llama.graph/aimdo-packed/12", {"seconds/plain": 2.3}),
    case("experts.modules/aimdo/12", {"first_over_used": 1.1, "streamed_over_arbitrary": 0.5}),
    *(case(f"mixture.graph/aimdo/{card}", ROUTES) for card in (16, 24)),
    case("mixture.graph/aimdo-packed/16"),
    case("mixture.graph/llama.cpp/16"),
    case("mixture.int8_graph/aimdo/16"),
    *(case(f"mixture.generate/aimdo/{card}", {"seconds/floor": 1.10}) for card in (16, 24)),
    case("mixture.static/aimdo/16", {"seconds/peer": 0.8}),
    case("mixture.static/llama.cpp/16"),
    case("mixture.generate/accelerate/16"),
    case("mixture.int8_generate/aimdo/16"),
    *(case(f"mixture.prompt/aimdo/{card}", {"seconds/floor": 1.15}) for card in (16, 24)),
    case("mixture.prompt/aimdo-packed/16"),
    case("mixture.prompt/llama.cpp/16"),
    case("comfyui.bf16/aimdo/16", IN_COMFYUI, "comfyui.bf16/comfy-aimdo/16"),
    case("comfyui.bf16/aimdo-no-engine/16", KEEPS_UP, "comfyui.bf16/comfy-aimdo/16"),
    case("comfyui.bf16/comfy-aimdo/16"),
    case("comfyui.steady/aimdo/12", {"seconds/baseline": 0.62}, "comfyui.steady/comfy-aimdo/12"),
    case("comfyui.steady/comfy-aimdo/12"),
    case("comfyui.fp8/aimdo/8", {"seconds/baseline": 0.85}, "comfyui.fp8/comfy-aimdo/8"),
    case("comfyui.fp8/comfy-aimdo/8"),
    case("comfyui.gguf/aimdo/8", {"seconds/baseline": 0.8}, "comfyui.gguf/comfy-aimdo/8"),
    case("comfyui.gguf/aimdo-kernels/8", {"seconds/baseline": 0.8}, "comfyui.gguf/comfy-aimdo/8"),
    case("comfyui.gguf/comfy-aimdo/8"),
    case("comfyui.lora/aimdo/16", NEW_STRENGTH, "comfyui.lora/comfy-aimdo/16"),
    case("comfyui.lora/comfy-aimdo/16"),
    case("comfyui.two_models/aimdo/12/ram=32", FASTER, "comfyui.two_models/comfy-aimdo/12/ram=32"),
    case("comfyui.two_models/comfy-aimdo/12/ram=32"),
    case("comfyui.wan/aimdo/third"),
    case("comfyui.wan/comfy-aimdo/third"),
    case("oversize.head/aimdo/whole"),
    case("vbar.fault/aimdo/whole", {"seconds/peer": 0.25}),
    case("vbar.fault/comfy-aimdo/whole"),
    case("packing.kernel/aimdo/whole", {"copy_over_slowest_rate": 1.667}),
    case("packing.bits/aimdo/whole"),
    *(case(f"misses.{room}/aimdo/whole", MISSES) for room in ("fifth", "third", "half")),
    *(case(f"scale.{what}/aimdo/whole", SCALES) for what in ("layers", "pages", "models")),
    case("scale.recording/aimdo/whole", {"share_of_time": 0.01}),
]
# Peers that may run out of memory, which is then their result.
KNOWN_TO_FAIL = {"formats.nf4/diffusers-group/6", "comfyui.wan/comfy-aimdo/third"}


def _matches(pattern, with_peers):
    """A full name need not be listed: any card and allocator will do, though with no bounds."""
    if named := [each for each in CASES if str(each.run) == pattern]:
        return named
    globs = (pattern, f"{pattern}[./]*")
    found = [each for each in CASES if any(fnmatchcase(str(each.run), glob) for glob in globs)]
    if found := [each for each in found if with_peers or each.run.is_ours]:
        return found
    try:
        unlisted = case(pattern)
    except ValueError:
        unlisted = None
    if not unlisted or unlisted.run.workload not in {each.run.workload for each in CASES}:
        raise LookupError(f"nothing matches {pattern}")
    return [unlisted]


def select(patterns, with_peers):
    found = {each.run: each for pattern in patterns for each in _matches(pattern, with_peers)}
    return list(found.values())


def runs_for(chosen, check):
    """Each once. A check times nothing, so it needs a baseline only for a peer's outputs."""
    runs = []
    for each in chosen:
        baseline = each.baseline if each.baseline and (each.baseline.is_peer or not check) else None
        runs += [each.run.plain, baseline, each.run]
    return list(dict.fromkeys(filter(None, runs)))
