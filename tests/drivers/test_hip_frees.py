"""On ROCm 7.2, what torch unmaps is not freed either. tests/real_hip shares the first test."""

import ctypes
import os
from pathlib import Path

import aimdo
from fake_driver.names import LINUX

from .hip_tensors import AsyncTensor, ExpandableTensor, NativeTensor
from .rig import GIB, MIB
from .scenario import Without, scenario

TENSOR_BYTES = 64 * MIB


@scenario(
    Without("hooking HSA", "hip_hooks.c", "hip_hook_unmaps()", "0"),
    vendor="rocm",
    system="linux",
    options={"gfx": 0x1100, "lossy_ns": 0},
    AIMDO_SIM_VRAM="256MiB",
    AIMDO_HEADROOM="32MiB",
)
def test_memory_that_torch_frees_comes_back_to_the_weights(rig):
    # These are older than the hooks, as when torch has been at work before aimdo starts.
    kinds = NativeTensor, AsyncTensor, ExpandableTensor
    tensors = [kind(rig.runtime.torch, TENSOR_BYTES) for kind in kinds]
    vbar = aimdo.VBAR(GIB)
    for tensor in tensors:
        held, used = rig.fill(vbar), rig.used_bytes
        tensor.free()
        assert rig.used_bytes <= used - TENSOR_BYTES, tensor
        rig.poll()
        assert rig.fill(vbar) >= held + TENSOR_BYTES, tensor


@scenario(
    Without("sparing other copies", "linux/addresses.c", "{path, NULL}", '{"libamdhip64", NULL}'),
    vendor="rocm",
    system="linux",
)
def test_another_copy_of_hip_keeps_its_own_hsa(rig):
    assert rig.device.hooks_fire()
    ctypes.CDLL(str(Path(os.environ["FAKE_DRIVER"], LINUX["rocm"]["driver_7"])))
    assert rig.library.aimdo_hooks_install() == 0
