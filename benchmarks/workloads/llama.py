"""The decoding workload: Llama-3-8B with random bf16 weights, under generate()."""

import time
from itertools import pairwise
from statistics import median

import accelerate
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common import workload
from benchmarks.common.gauges import digest

CONFIG = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
PROMPT_TOKENS, NEW_TOKENS, COMPARED_TOKENS = 128, 32, 5


def build(**changes):
    with accelerate.init_empty_weights():
        model = LlamaForCausalLM(LlamaConfig(**CONFIG | changes, eos_token_id=None))
    return workload.fill(model)


class Clock:
    """A streamer: generate() hands it each token, once that has reached the CPU."""

    def __init__(self):
        self.times = []

    def put(self, token):
        self.times.append(time.perf_counter())

    def end(self):
        self.token_seconds = median(after - before for before, after in pairwise(self.times[1:]))


def tokens(model, count, device="cuda"):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(model.config.vocab_size, (1, count), generator=generator).to(device)


def decode(model, count=NEW_TOKENS, device="cuda"):
    """Seconds a token, and a digest of the first logits."""
    clock, options = Clock(), {"output_logits": True, "return_dict_in_generate": True}
    prompt = tokens(model, PROMPT_TOKENS, device)
    output = model.generate(prompt, max_new_tokens=count, streamer=clock, **options)
    return clock.token_seconds, digest(torch.stack(output.logits[:COMPARED_TOKENS]))
