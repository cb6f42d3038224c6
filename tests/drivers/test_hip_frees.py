"""What HIP 7 does to torch's own memory on Linux. tests/real_hip shares the first two tests."""

import ctypes
import os
from pathlib import Path

import aimdo
from fake_driver.names import LINUX

from .hip_tensors import AsyncTensor, ExpandableTensor, NativeTensor
from .rig import GIB, MIB
from .scenario import Without, scenario

TENSOR_BYTES = 64 * MIB
MACHINE = {
    "vendor": "rocm",
    "system": "linux",
    "options": {"gfx": 0x1100, "lossy_ns": 0},
    "AIMDO_SIM_VRAM": "512MiB",
    "AIMDO_HEADROOM": "32MiB",
    "DEBUG_HIP_MEM_POOL_VMHEAP": "1",
}


@scenario(Without("hooking HSA", "hip_hooks.c", "hip_hook_unmaps()", "0"), **MACHINE)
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
    Without("room for the pool", "linux/machine.c", "if (pool_maps_chunks())", "if (0)"),
    Without("room for two more chunks", "allocator/pressure.c", "(2 * chunk_bytes)", "0"),
    **MACHINE,
)
def test_pool_never_runs_out_while_weights_could_give_way(rig):
    vbar, torch = aimdo.VBAR(GIB), rig.runtime.torch
    for size in (256 * MIB, 100 * MIB, 64 * MIB):
        rig.poll()
        rig.fill(vbar)
        tensor = AsyncTensor(torch, size)
        assert 0 < vbar.resident_bytes <= rig.used_bytes - size
        assert torch.torch_free(tensor.address, tensor.ordered, None) == 0
        if size > 128 * MIB:  # so that the next finds little that is idle, and the last much
            assert torch.torch_trim() == 0


@scenario(
    Without("sparing other copies", "linux/addresses.c", "{path, NULL}", '{"libamdhip64", NULL}'),
    vendor="rocm",
    system="linux",
)
def test_another_copy_of_hip_keeps_its_own_hsa(rig):
    assert rig.device.hooks_fire()
    ctypes.CDLL(str(Path(os.environ["FAKE_DRIVER"], LINUX["rocm"]["driver_7"])))
    assert rig.library.aimdo_hooks_install() == 0
