"""Runs an operation of aimdo-kernels, and checks both its result and which kernels gave it."""

import torch

import aimdo_kernels
from aimdo_kernels._check import cases, checking
from aimdo_kernels._ops import adaln, gemm, gguf, rope, rowwise, tensorwise
from quantised_kernels.calls import draw_call
from quantised_kernels.test_operations import NAMES, allowed

CPU = torch.device("cpu")
PRODUCTS = list(gemm.NAMES)
OTHERS = [name for name in NAMES if name not in PRODUCTS]

# The first key that is part of an operation's name gives its kernels. The last writes its result.
KERNELS = {
    "linear": [rowwise.quantise, gemm.gemm],
    "scaled_mm": [gemm.gemm],
    "awq": [gemm.gemm],
    "adaln": [adaln.modulate],
    "rope": [rope.rope],
    "gguf": [gguf.from_blocks],
    "stochastic_rounding_fp8": [tensorwise.to_fp8_stochastic],
    "dequantize_per_tensor_fp8": [tensorwise.from_fp8],
    "quantize_per_tensor_fp8": [tensorwise.to_fp8],
    "tensorwise": [tensorwise.absmax, tensorwise.to_int8],
    "dequantize": [rowwise.dequantise],
    "quantize": [rowwise.quantise],
}


def kernels_of(name):
    return next(kernels for part, kernels in KERNELS.items() if part in name)


def check_usual_calls(gpu, name, size):
    """The doctor's, which are laid out as a model's are."""
    for case in cases.cases_of(name, size, CPU):
        gpu.executed.clear()
        outcome = checking.check(case)
        assert outcome.ok, outcome
        assert gpu.executed == set(kernels_of(name))


def check_odd_call(gpu, name, seed):
    ours, theirs = (draw_call(name, seed, CPU) for _ in range(2))
    gpu.executed.clear()
    result, expected = getattr(aimdo_kernels, name)(**ours), checking.reference_for(name)(**theirs)
    assert kernels_of(name)[-1] in gpu.executed
    assert checking.difference(name, result, expected) <= allowed(name, ours, expected)
