"""Llama-3-8B with random bf16 weights, decoding."""

import time
from functools import partial
from itertools import pairwise
from statistics import median

import accelerate
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks.gauges import GB, Timer
from benchmarks.workloads.parts import Workload, fill, home, repeatable_attention, replaying

LAYERS = 32
CONFIG = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
CONFIG |= {"max_position_embeddings": 1 << 17}
TINY = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
PROMPT_TOKENS, NEW_TOKENS, COMPARED_TOKENS, TOKENS_PER_STEP = 128, 16, 5, 4
DRAFTED_TOKENS, TURNS_WITH_ONE_TOKEN = 8, 9
CHUNKS, CHUNK_TOKENS = 16, 1024  # 2 GiB of KV cache
TOKENS_AFTER_CONTEXT = 10  # enough for a median that leaves out the change from the prompt


def build(layers, tiny, device="cpu"):
    config = CONFIG | (TINY if tiny else {}) | {"num_hidden_layers": min(LAYERS, layers)}
    with accelerate.init_empty_weights():
        model = LlamaForCausalLM(LlamaConfig(**config, eos_token_id=None))
    return fill(model, device)


def tokens(model, count, device):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(model.config.vocab_size, (1, count), generator=generator).to(device)


class Clock:
    """A streamer: generate() hands it each token, once that has reached the CPU."""

    def __init__(self):
        self.times = []

    def put(self, token):
        self.times.append(time.perf_counter())

    def end(self):
        self.token_seconds = median(after - before for before, after in pairwise(self.times[1:]))


def answer(count, device, model, **options):
    """The first logits, and the time of that many tokens at the median's pace."""
    clock, options = Clock(), options | {"output_logits": True, "return_dict_in_generate": True}
    prompt = tokens(model, PROMPT_TOKENS, device)
    output = model.generate(prompt, max_new_tokens=count, streamer=clock, **options)
    return torch.stack(output.logits[:COMPARED_TOKENS]), count * clock.token_seconds


def generating(job, model, **options):
    """A host's speed drifts, so turns are short. accelerate takes seconds for a token."""
    slow = job.run.offloader == "accelerate"
    count = COMPARED_TOKENS if slow or job.check else NEW_TOKENS
    usual = {"warm_up_steps": 0 if slow else 1, "timed_steps": 1 if slow else 15}
    return Workload(model, partial(answer, count, job.device), passes=count, **usual | options)


def _embedding_share(model, timer, figures):
    embedding_gb = model.get_input_embeddings().weight.nbytes / GB
    beyond_layers = figures["streamed_gb"] + figures["resident_gb"] - figures["weights_gb"]
    return {"embedding_share_moved": 1 + beyond_layers / embedding_gb}


def generate(job):
    model = build(sum(job.depth), job.simulated, home(job))
    return generating(job, model, host_bound=True, more_figures=_embedding_share)


def long_context(job):
    """Weights must give way as the KV cache grows."""
    chunk_tokens = 8 if job.simulated else CHUNK_TOKENS

    @repeatable_attention()
    def grow_cache(model):
        cache = DynamicCache()
        for chunk in tokens(model, CHUNKS * chunk_tokens, job.device).split(chunk_tokens, 1):
            logits = model(chunk, past_key_values=cache, logits_to_keep=1).logits
        for _ in range(8):
            logits = model(logits.argmax(-1), past_key_values=cache).logits
        work.cache = cache  # so that the resident weights are counted beside it
        return logits

    model = build(sum(job.depth), job.simulated)
    set_up = partial(answer, COMPARED_TOKENS, job.device)
    work = Workload(model, grow_cache, set_up=set_up, warm_up_steps=0, timed_steps=1)
    return work


def _read_bytes(model, prompt_tokens):
    """By one token: the KV cache, and every weight but the embedding table."""
    config, table = model.config, model.get_input_embeddings().weight
    row_bytes = 2 * config.num_key_value_heads * config.head_dim * table.element_size()
    cache_bytes = config.num_hidden_layers * prompt_tokens * row_bytes
    return sum(each.nbytes for each in model.parameters()) - table.nbytes + cache_bytes


def _context(job, prompt_tokens):
    """A step is one call of generate(), whose prompt and tokens are timed apart."""
    model = build(sum(job.depth), job.simulated, home(job))
    prompt = tokens(model, prompt_tokens if job.timed else PROMPT_TOKENS, job.device)
    figures = {"read_gb": _read_bytes(model, prompt.shape[1]) / GB}
    options = {"output_logits": True, "return_dict_in_generate": True}

    @repeatable_attention()
    def respond(model):
        clock, started = Clock(), time.perf_counter()
        output = model.generate(
            prompt, max_new_tokens=TOKENS_AFTER_CONTEXT, streamer=clock, **options
        )
        figures["prompt_seconds"] = clock.times[1] - started  # the first is the prompt itself
        figures.setdefault("first_prompt_seconds", figures["prompt_seconds"])
        return torch.stack(output.logits), clock.token_seconds

    return Workload(model, respond, warm_up_steps=1, timed_steps=1, spills=True, figures=figures)


def context_32k(job):
    return _context(job, 1 << 15)


def context_64k(job):
    return _context(job, 1 << 16)


def _decoding(job, wrap):
    """A step is a few tokens after the same prompt. Each reaches the host, as in generate()."""
    model = build(sum(job.depth), job.simulated)
    prompt = tokens(model, PROMPT_TOKENS, job.device)
    cache, token = StaticCache(model.config, 2 * PROMPT_TOKENS), prompt[:, :1].clone()
    forward = wrap(lambda model: model(token, past_key_values=cache).logits)

    def prefill(model):
        model(prompt, past_key_values=cache, logits_to_keep=1)

    def decode(model):
        for _ in range(TOKENS_PER_STEP):
            logits = forward(model)
            token.fill_(int(logits.argmax()))
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], TOKENS_PER_STEP)
        token.copy_(prompt[:, :1])
        return logits

    return Workload(model, decode, set_up=prefill, passes=TOKENS_PER_STEP, host_bound=True)


def drafted(job):
    """A pass that checks a draft, as assisted generation and prompt look-up make it."""
    model, cache = build(sum(job.depth), job.simulated, home(job)), DynamicCache()

    def check(count, model):
        logits = model(tokens(model, 1 + count, job.device), past_key_values=cache).logits
        cache.crop(-1 - count)
        return logits

    def prefill(model):
        model(tokens(model, PROMPT_TOKENS, job.device), past_key_values=cache, logits_to_keep=1)

    def beside_one_token(model, timer, figures):
        one = Timer(torch.no_grad()(partial(check, 0, model)), job.device)
        turns = [(timer.step(), one.step()) for _ in range(TURNS_WITH_ONE_TOKEN)]
        seconds, one_seconds = map(median, zip(*turns, strict=True))
        return {"one_token_seconds": one_seconds, "over_one_token": seconds / one_seconds}

    step, read = partial(check, DRAFTED_TOKENS), {"read_gb": _read_bytes(model, PROMPT_TOKENS) / GB}
    return Workload(model, step, set_up=prefill, figures=read, more_figures=beside_one_token)


def step(job):
    return _decoding(job, lambda forward: forward)


def graph(job):
    return _decoding(job, partial(replaying, device=job.device))
