"""Has Triton, aimdo-kernels and torch take the CPU for an interpreted GPU."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import triton

from aimdo_core.experts import kernels as expert_kernels
from aimdo_kernels._runtime import calls, launch_cache, targets

_divide, _data_ptr = torch.Tensor.__truediv__, torch.Tensor.data_ptr
_ALLOCATORS = [
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (torch.Tensor, "new_empty"),
]


def _divide_as_on_a_gpu(x, y):
    """There torch multiplies by a number's reciprocal, and the kernels follow it."""
    if torch.is_tensor(y) or not x.is_floating_point() or x.dtype == torch.float64:
        return _divide(x, y)
    return (x.float() * float(np.float32(1) / np.float32(y))).to(x.dtype)


def _poisoning(allocate):
    """Or what a kernel fails to write could still hold the right answer, from an earlier call."""

    def allocate_poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        tensor.untyped_storage().fill_(0x7F)
        return tensor

    return allocate_poisoned


@contextmanager
def computing_on(gpu):
    def data_ptr(tensor):
        gpu.addressed[tensor] = None
        return _data_ptr(tensor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", gpu)
        patch.setattr(expert_kernels, "raw_address", data_ptr)
        patch.setattr(calls, "DEVICE_TYPE", "cpu")
        patch.setattr(targets, "target_of", lambda device: gpu.target)
        patch.setattr(launch_cache, "cache", {})
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.Tensor, "data_ptr", data_ptr)
        patch.setattr(torch.Tensor, "__truediv__", _divide_as_on_a_gpu)
        for owner, name in _ALLOCATORS:
            patch.setattr(owner, name, _poisoning(getattr(owner, name)))
        yield gpu
