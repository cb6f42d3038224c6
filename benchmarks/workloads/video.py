"""Wan 14B's transformer, on 81 frames at 480 x 832, and on longer videos at 720 x 1280."""

import accelerate
import torch
from diffusers import WanTransformer3DModel

from benchmarks.workloads.parts import Workload, draw, fill, forward, home

LAYERS, LATENTS = 40, (1, 16, 21, 60, 104)
TINY, TINY_LATENTS = {"num_attention_heads": 2, "ffn_dim": 512}, (1, 16, 2, 4, 4)


def _build(job, layers, device):
    with accelerate.init_empty_weights():
        config = TINY if job.simulated else {}
        model = WanTransformer3DModel(num_layers=min(LAYERS, layers), **config)
    return fill(model, device)


def _forward(job, latents):
    inputs = draw(job.device, hidden_states=latents, encoder_hidden_states=(1, 512, 4096))
    return forward(inputs | {"timestep": torch.ones(1, device=job.device)})


def step(job):
    latents = TINY_LATENTS if job.simulated else LATENTS
    return Workload(_build(job, sum(job.depth), "cpu"), _forward(job, latents), timed_steps=5)


def _at_720p(job, frames, warm_up_steps):
    """A step takes up to a minute. So one block warms the GPU's libraries, which is all the
    warm-up that the plain model needs, and a small card has no room to do that at full size."""
    latents = (1, 16, (frames + 3) // 4, 90, 160) if job.timed else TINY_LATENTS
    plain, model = job.run.offloader == "plain", _build(job, sum(job.depth), home(job))
    if job.timed:
        _forward(job, latents if plain else TINY_LATENTS)(_build(job, 1, job.device).to(job.device))
    if not plain:
        torch.cuda.empty_cache()
    steps = {"warm_up_steps": 0 if plain else warm_up_steps, "timed_steps": 1}
    return Workload(model, _forward(job, latents), spills=True, **steps)


def frames_81(job):
    return _at_720p(job, 81, 1)


def frames_161(job):
    """Beside so long a step, what the first one costs more is small."""
    return _at_720p(job, 161, 0)
