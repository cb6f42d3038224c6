"""FLUX's VAE, decoding one large image without tiles."""

import accelerate
from diffusers import AutoencoderKL

from benchmarks.workloads.parts import Workload, draw, fill

# 2,560 pixels a side. The largest activation is then 3.4 GB, and under 2^31 elements.
LATENT_SIDE, TINY_LATENT_SIDE = 320, 4


def build(tiny):
    with accelerate.init_empty_weights():
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[32] * 4 if tiny else [128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            shift_factor=0.1159,
        )
    return fill(vae)


def decode(job):
    side = LATENT_SIDE if job.timed else TINY_LATENT_SIDE
    inputs = draw(job.device, z=(1, 16, side, side))
    steps = {"warm_up_steps": 1, "timed_steps": 3 if job.run.offloader == "plain" else 1}
    return Workload(
        build(job.simulated), lambda vae: vae.decode(**inputs).sample, spills=True, **steps
    )
