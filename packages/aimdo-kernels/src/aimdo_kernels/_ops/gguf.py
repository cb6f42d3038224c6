"""GGUF's blocks, as an operation."""

from collections.abc import Callable

import torch
from torch import Tensor

from aimdo_core.packing.gguf_kernel import RUN_SIZE, RUNS_PER_PROGRAM, WARPS, from_blocks
from aimdo_core.torch_compat.plain_tensors import bare
from aimdo_core.torch_compat.triton_floats import DTYPES

from .._runtime.calls import (
    FLOATS,
    ceil_div,
    launch,
    need,
    need_dtype,
    need_programs,
    need_tensor,
    operation,
)
from .._runtime.launch_cache import tracked

# The values in a block, and its bytes.
BLOCKS = {
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}


@operation
def dequantize_gguf(
    data: Tensor,
    kind: str,
    dtype: torch.dtype = torch.float16,
    compute_dtype: torch.dtype = torch.float16,
) -> Callable[[], Tensor]:
    """`data` is uint8, with whole blocks along its last axis. `kind` is a name such as "Q4_K".

    diffusers and ComfyUI-GGUF compute in float16, and the gguf package in float32.
    """
    need_tensor("data", data, [torch.uint8])
    need(kind in BLOCKS, "kind must be Q8_0, Q4_0, Q4_K, Q5_K or Q6_K")
    need_dtype("dtype", dtype, FLOATS)
    need_dtype("compute_dtype", compute_dtype, FLOATS)
    data, (values, size) = bare(data), BLOCKS[kind]
    need(data.ndim and data.shape[-1] % size == 0, "a row of data must be whole blocks")
    runs = data.numel() // size * values // RUN_SIZE
    need_programs(programs := ceil_div(runs, RUNS_PER_PROGRAM))

    def run() -> Tensor:
        shape = (*data.shape[:-1], data.shape[-1] // size * values)
        out = tracked(torch.empty(shape, dtype=dtype, device=data.device))
        constants = (kind, values, size, DTYPES[compute_dtype])
        launch(from_blocks, programs, data.contiguous(), out, runs, *constants, num_warps=WARPS)
        return out

    return run
