"""Decodes and reads a prompt, plain or offloaded, in a process of its own."""

import time

import torch
from transformers import StaticCache

import aimdo
from benchmarks.common import harness, llama, workload
from benchmarks.common.gauges import digest, machine
from benchmarks.mixture import model as mixture
from benchmarks.mixture import routing
from benchmarks.mixture.routing import TIMED_TOKENS, WARM_UP_TOKENS
from benchmarks.setups.contestant import PLACERS
from benchmarks.uses.decoding import measure_accelerate

LONG_PROMPT_TOKENS = 2048
# Where in the routing generate() begins: its prompt is what the graph has just decoded.
GENERATION_START = WARM_UP_TOKENS + TIMED_TOKENS - llama.PROMPT_TOKENS


def _uploaded_bytes():
    return aimdo.stats().uploaded_bytes


@workload.repeatable_attention()
def in_a_graph(model, driver, device):
    """Each token reaches the host, as in generate()."""
    prompt, usual = llama.tokens(model, 16, device), model.config._experts_implementation
    cache = StaticCache(model.config, 2 * (WARM_UP_TOKENS + TIMED_TOKENS))
    model(prompt, past_key_values=cache, logits_to_keep=1)
    model.set_experts_implementation("batched_mm")
    token = prompt[:, :1].clone()
    forward = workload.replaying(lambda: model(token, past_key_values=cache).logits)

    def decode(count):
        for _ in range(count):
            logits = forward()
            token.fill_(int(logits.argmax()))
        return logits

    decode(1)
    driver.position.zero_()
    decode(WARM_UP_TOKENS)
    before, started = _uploaded_bytes(), time.perf_counter()
    logits = decode(TIMED_TOKENS)
    seconds, missed_bytes = time.perf_counter() - started, _uploaded_bytes() - before
    model.set_experts_implementation(usual)
    per_token = {"seconds": seconds / TIMED_TOKENS, "missed_bytes": missed_bytes / TIMED_TOKENS}
    return per_token | {"digest": digest(logits), "resident_bytes": aimdo.stats().resident_bytes}


def generating(model, driver, device):
    driver.position.fill_(GENERATION_START)
    seconds, output = llama.decode(model, device=device)
    missed_bytes = aimdo.stats().expert_bytes_per_pass
    return {"seconds": seconds, "digest": output, "missed_bytes": missed_bytes}


def reading_a_prompt(model, driver, device):
    prompt = llama.tokens(model, LONG_PROMPT_TOKENS, device)

    def run():
        driver.position.zero_()
        return model(prompt, logits_to_keep=1).logits

    timer = workload.Timer(run, device)
    timer.step()
    before = _uploaded_bytes()
    result = {"seconds": timer.median(3), "missed_bytes": (_uploaded_bytes() - before) / 3}
    return result | {"digest": " ".join(sorted(timer.digests))}


@torch.no_grad()
def contest(job, device="cuda", **shape):
    home = device if job["placer"] == "plain" else "cpu"
    model = mixture.build(job["int8"], home, num_hidden_layers=job["layers"], **shape)
    config = model.config
    chosen = routing.enlarge(torch.load(job["routing"]), job["layers"], config.num_experts)
    driver = mixture.Driver(model, chosen, device)
    if job["placer"] == "accelerate":
        driver.position.fill_(GENERATION_START)
        return {"generate()": measure_accelerate(model)}
    sizes = [(each.dim() == 3 and each.shape[2] > 1, each.nbytes) for each in model.parameters()]
    expert_bytes = sum(size for is_stack, size in sizes if is_stack) // job["layers"]
    expert_bytes //= config.num_experts
    PLACERS[job["placer"]](model)
    ways = {"graph": in_a_graph, "generate()": generating}
    ways |= {} if job["int8"] else {"prompt": reading_a_prompt}
    result = {name: way(model, driver, device) for name, way in ways.items()}
    figures = aimdo.stats()
    result["token_bytes"] = expert_bytes * job["layers"] * config.num_experts_per_tok
    if job["placer"] == "packed":
        result["token_bytes"] *= 1 - figures.saved_bytes / figures.weight_bytes
    if job["placer"] != "plain":
        absent = (figures.weight_bytes - result["graph"]["resident_bytes"]) // expert_bytes
        result["room"] = job["layers"] * config.num_experts - absent
        decoded = chosen[: WARM_UP_TOKENS + TIMED_TOKENS]
        result["simple"] = routing.simple_miss_rates(decoded, result["room"], WARM_UP_TOKENS)
    return result


if __name__ == "__main__":
    harness.serve(lambda job: machine() | contest(job))
