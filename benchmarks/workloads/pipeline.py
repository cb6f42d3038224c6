"""FLUX's text encoders, half of its transformer and its VAE, on three prompts in a row."""

from itertools import cycle

import accelerate
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline
from transformers import BertTokenizer, CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

from benchmarks.workloads import flux, vae
from benchmarks.workloads.parts import Workload, fill

PROMPTS = ["a cat", "a dog", "a cat a dog"]
IMAGE = {"height": 1024, "width": 1024, "num_inference_steps": 20}
TINY_IMAGE = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 8}
# Model offload needs each component to fit on its own.
DEPTH = (10, 20)
T5, TINY_T5 = {"d_ff": 10240, "num_heads": 64}, {"d_ff": 64, "num_heads": 1, "vocab_size": 8}


def _build(depth, tiny):
    words = {word: index for index, word in enumerate(["<pad>", "a", "cat", "dog", "</s>"])}
    tokenizer = BertTokenizer(vocab=words, pad_token="<pad>", unk_token="</s>", model_max_length=77)
    clip = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": min(12, sum(depth))}
    t5 = {"d_model": 4096, "num_layers": min(24, sum(depth)), "feed_forward_proj": "gated-gelu"}
    with accelerate.init_empty_weights():
        clip = CLIPTextModel(CLIPTextConfig(**clip))
        t5 = T5EncoderModel(T5Config(**t5, **TINY_T5 if tiny else T5))
    t5.tie_weights()
    transformer = flux.build(list(map(min, depth, DEPTH)), tiny)
    parts = (vae.build(tiny), fill(clip), tokenizer, fill(t5), tokenizer, transformer)
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), *parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def prompt(job):
    prompts, image = cycle(PROMPTS), TINY_IMAGE if job.simulated else IMAGE

    def paint(pipeline):
        generator = torch.Generator().manual_seed(0)
        return pipeline(next(prompts), generator=generator, output_type="pt", **image).images.cpu()

    return Workload(_build(job.depth, job.simulated), paint, warm_up_steps=1, timed_steps=2)
