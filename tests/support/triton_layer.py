"""A layer whose kernel takes its weight by raw pointer. Only a GPU build of torch has Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def multiply(x, weight, out, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, tl.load(x + at) * tl.load(weight + at))


class Scaled(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(size) + 0.5)

    def forward(self, x):
        out = torch.empty_like(x)
        multiply[(len(x) // BLOCK,)](x, self.weight, out, BLOCK)
        return out
