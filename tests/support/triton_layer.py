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


@triton.jit
def negate(weight, block: tl.constexpr):
    at = weight + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(at, -tl.load(at))


@triton.jit
def product(x, weight, out, steps, block: tl.constexpr):
    square = tl.arange(0, block)[:, None] * block + tl.arange(0, block)[None, :]
    left, right, target = x + square, weight + square, out + square
    for _ in range(steps):
        tl.store(target, tl.dot(tl.load(left), tl.load(right)))
        left, right, target = left + block, right + block, target + block


@triton.jit
def taking_turns(first, second, third, steps):
    for _ in range(steps):
        tl.store(first, tl.load(third))
        first, second = second, first


@triton.jit
def branching(first, second, third, flag):
    if flag > 3:  # noqa: SIM108
        target = first + tl.load(third).to(tl.int32)
    else:
        target = second
    tl.atomic_add(target, 1.0)


@triton.jit
def by_number(first, second, third, steps):
    tl.store((first.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), tl.load(second))
    while steps > 0:
        tl.store(third, 0.0)
        third, steps = third + 1, steps - 1


@triton.jit
def negate_if(weight, flag, block: tl.constexpr):
    at = weight + tl.program_id(0) * block + tl.arange(0, block)
    if flag != 1:  # Triton compiles a version for 1, which has no store
        tl.store(at, -tl.load(at))
