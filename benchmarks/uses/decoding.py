"""Random-weight Llama-3-8B decoding with generate(), on a 12 GiB card and on one where it fits."""

import copy
from statistics import median

import accelerate
import torch
from transformers import DynamicCache

import aimdo
from benchmarks.common import harness, workload
from benchmarks.common.gauges import digest, machine
from benchmarks.common.llama import COMPARED_TOKENS, NEW_TOKENS, build, decode, tokens

JOBS = {"fits": 0, "aimdo": 12, "accelerate": 12}
ROUNDS = 40
CHUNKS, CHUNK_TOKENS = 16, 1024  # 2 GiB of KV cache


@workload.repeatable_attention()
def grow_cache(model):
    cache = DynamicCache()
    for chunk in tokens(model, CHUNKS * CHUNK_TOKENS).split(CHUNK_TOKENS, 1):
        logits = model(chunk, past_key_values=cache, logits_to_keep=1).logits
    for _ in range(8):
        logits = model(logits.argmax(-1), past_key_values=cache).logits
    return {"long_digest": digest(logits), "long_resident_bytes": aimdo.stats().resident_bytes}


def measure_fitting(model):
    """In short turns, because decoding is as fast as the host is at that moment."""
    plain = copy.deepcopy(model).to("cuda")
    decode(plain)
    weight_bytes = sum(parameter.nbytes for parameter in plain.parameters())
    result = {
        "weight_bytes": weight_bytes,
        "table_bytes": plain.get_input_embeddings().weight.nbytes,
        "activation_bytes": torch.cuda.max_memory_allocated() - weight_bytes,
    }
    result |= grow_cache(plain)
    decode(aimdo.offload(model))
    rounds = [[decode(each, COMPARED_TOKENS) for each in (plain, model)] for _ in range(ROUNDS)]
    for name, runs in zip(("plain_", ""), zip(*rounds, strict=True), strict=True):
        result |= {f"{name}seconds": median(run[0] for run in runs), f"{name}digest": runs[-1][1]}
    return result | {"ratios": [ours[0] / theirs[0] for theirs, ours in rounds]}


def measure_aimdo(model):
    decode(aimdo.offload(model))
    before = aimdo.stats()
    seconds, output = decode(model)
    after = aimdo.stats()
    return grow_cache(model) | {
        "seconds": seconds,
        "digest": output,
        "streamed_bytes": (after.uploaded_bytes - before.uploaded_bytes) / NEW_TOKENS,
        "stall_seconds": (after.stall_seconds - before.stall_seconds) / NEW_TOKENS,
        "resident_bytes": after.resident_bytes,
    }


def measure_accelerate(model):
    room = {0: torch.cuda.mem_get_info()[0] - (512 << 20), "cpu": "64GiB"}
    places = accelerate.infer_auto_device_map(model, room, model._no_split_modules)
    seconds, output = decode(accelerate.dispatch_model(model, places), COMPARED_TOKENS)
    return {"seconds": seconds, "digest": output}


@torch.no_grad()
def measure(job):
    result = machine()
    own = {"fits": measure_fitting, "aimdo": measure_aimdo, "accelerate": measure_accelerate}
    return result | own[job["name"]](build())


def report(results):
    fits, ours, peer = results["fits"], results["aimdo"], results["accelerate"]
    cannot_fit = fits["weight_bytes"] + fits["activation_bytes"] - ours["free_bytes"]
    floor, floor_without_table = (
        max(fits["plain_seconds"], size / ours["bus"])
        for size in (cannot_fit, cannot_fit - fits["table_bytes"])
    )
    rates = {
        "plain": fits["plain_seconds"],
        "aimdo where it fits": fits["seconds"],
        "the floor": floor,
        "the floor, less the embedding table": floor_without_table,
        "aimdo": ours["seconds"],
        "accelerate's device map": peer["seconds"],
    }
    for name, seconds in rates.items():
        print(f"  {name:38}{1 / seconds:7.2f} tokens/s")
    print(
        f"  aimdo streams {ours['streamed_bytes'] / 1e9:.2f} GB a token at a bus speed of "
        f"{ours['bus'] / 1e9:.1f} GB/s. Resident: {ours['resident_bytes'] / 1e9:.2f} GB, and "
        f"{ours['long_resident_bytes'] / 1e9:.2f} GB beside 2 GiB of KV cache"
    )
    outputs = {fits["plain_digest"], fits["digest"], ours["digest"]}
    yield "unlike outputs", len(outputs) - 1 + (ours["long_digest"] != fits["long_digest"]), 0
    yield "share of the floor's tokens/s lost", 1 - floor / ours["seconds"], 0.10
    yield "time / accelerate's", ours["seconds"] / peer["seconds"], 1
    layers = fits["weight_bytes"] - fits["table_bytes"]
    moved = ours["streamed_bytes"] + ours["resident_bytes"] - layers
    yield (
        "share of the embedding table on the device",
        moved / fits["table_bytes"],
        0.1,
    )
    yield "time where it fits / plain", median(fits["ratios"]), 1.10


if __name__ == "__main__":
    harness.serve(measure)
