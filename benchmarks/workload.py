"""The reference workload: FLUX.1's transformer with random bf16 weights, at 1024 x 1024."""

import hashlib
import statistics
import time

import torch
from diffusers import FluxTransformer2DModel

IMAGE_TOKENS, TEXT_TOKENS = 4096, 512
POOL_ELEMENTS = 1 << 26


def build(double_blocks, single_blocks):
    """On the CPU, in ordinary pageable memory, and the same in every process."""
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=double_blocks, num_single_layers=single_blocks)
    model = model.to(torch.bfloat16).to_empty(device="cpu").eval().requires_grad_(False)
    # Drawing twelve billion numbers would take minutes, so each weight is its own slice of a pool.
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(POOL_ELEMENTS, generator=generator) * 0.02).bfloat16()
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = pool[index * 1009 :][: parameter.numel()].view(parameter.shape)
        parameter.copy_(values + 1 if parameter.dim() == 1 and name.endswith("weight") else values)
    return model


def make_inputs():
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to("cuda", torch.bfloat16)

    return {
        "hidden_states": draw(1, IMAGE_TOKENS, 64),
        "encoder_hidden_states": draw(1, TEXT_TOKENS, 4096),
        "pooled_projections": draw(1, 768),
        "timestep": draw(1).sigmoid(),
        "img_ids": draw(IMAGE_TOKENS, 3),
        "txt_ids": draw(TEXT_TOKENS, 3),
    }


class Stepper:
    """Times forward passes, and remembers every distinct output."""

    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs
        self.digests = set()

    @torch.no_grad()
    def step(self):
        torch.cuda.synchronize()
        started = time.perf_counter()
        output = self.model(**self.inputs, return_dict=False)[0]
        # The whole device, so that a prefetch for the next step is not had for free.
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        output = output.cpu()
        assert output.isfinite().all()
        self.digests.add(hashlib.sha256(output.view(torch.uint8).numpy()).hexdigest())
        return seconds

    def steps(self, count):
        return [self.step() for _ in range(count)]

    def median(self, count):
        return statistics.median(self.steps(count))
