"""Draws a picture with a diffusers pipeline that need not fit in VRAM."""

import argparse

import torch
from diffusers import DiffusionPipeline

import aimdo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model", nargs="?", default="black-forest-labs/FLUX.1-schnell", help="name or folder"
)
parser.add_argument("--prompt", default="a cat asleep on a warm graphics card")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--size", type=int, default=1024, help="in pixels")
parser.add_argument("--output", default="image.png")
options = parser.parse_args()

# In place of from_pretrained, and of .to("cuda") or enable_model_cpu_offload()
pipeline = aimdo.load(DiffusionPipeline, options.model, dtype=torch.bfloat16)

result = pipeline(
    options.prompt,
    height=options.size,
    width=options.size,
    num_inference_steps=options.steps,
    generator=torch.Generator().manual_seed(0),
)
result.images[0].save(options.output)

print(f"Saved {options.output}")
print(aimdo.stats(pipeline))
