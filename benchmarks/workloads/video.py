"""Wan 14B's transformer, on 81 frames at 480 x 832."""

import accelerate
import torch
from diffusers import WanTransformer3DModel

from benchmarks.workloads.parts import Workload, draw, fill, forward

LAYERS, LATENTS = 40, (1, 16, 21, 60, 104)
TINY, TINY_LATENTS = {"num_attention_heads": 2, "ffn_dim": 512}, (1, 16, 2, 4, 4)


def step(job):
    config, latents = (TINY, TINY_LATENTS) if job.simulated else ({}, LATENTS)
    with accelerate.init_empty_weights():
        model = WanTransformer3DModel(num_layers=min(LAYERS, sum(job.depth)), **config)
    inputs = draw(job.device, hidden_states=latents, encoder_hidden_states=(1, 512, 4096))
    inputs["timestep"] = torch.ones(1, device=job.device)
    return Workload(fill(model), forward(inputs), timed_steps=5)
