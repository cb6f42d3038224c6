"""Which operations can run here. It imports Triton only if that is there."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from aimdo_core.torch_compat.triton_support import refusal, summary_of

from ._runtime import targets


class Support(NamedTuple):
    operations: tuple[str, ...] = ()
    reason: str | None = None  # why there are none
    targets: tuple[str, ...] = ()


def triton_target(target: targets.Target) -> Any:
    from triton.backends.compiler import GPUTarget

    if target.is_amd:
        return GPUTarget("hip", target.name, 64 if target.name.startswith("gfx9") else 32)
    return GPUTarget("cuda", target.capability, 32)


def probe(gpus: Sequence[targets.Target]) -> None:
    """Launches only on the current GPU, since that takes memory on it."""
    import triton

    from ._ops import tensorwise
    from ._runtime.calls import DEVICE_TYPE

    signature = {"x": "*fp32", "out": "*i32", "count": "i32"}
    for target in () if targets.INTERPRETED else gpus:
        source = triton.compiler.ASTSource(tensorwise.absmax, signature)
        triton.compile(source, triton_target(target), {"num_warps": 8})
    x = torch.tensor([-254.0, 10.0], dtype=torch.float32, device=DEVICE_TYPE)
    if (codes := tensorwise.quantize_int8_tensorwise(x)[0].tolist()) != [-127, 5]:
        raise RuntimeError(f"a kernel gave {codes}")


@functools.cache
def support() -> Support:
    """What every GPU can run, since a launch follows its tensor."""
    if reason := targets.what_is_missing():
        return Support(reason=reason)
    gpus = list(dict.fromkeys(map(targets.target_of, targets.devices())))
    names = tuple(target.name for target in gpus)
    try:
        if reason := refusal(*names):
            return Support(reason=reason, targets=names)
        from . import _ops

        probe(gpus)
    except Exception as error:  # Triton's compilers and loaders raise every kind
        detail = summary_of(error)
        reason = (
            f"this Triton cannot run a kernel on {' and '.join(names)} ({detail}): install the one "
            "that came with your torch, and a C compiler. RDNA 2 needs a Triton before 3.9"
        )
        return Support(reason=reason, targets=names)
    return Support(_ops.operations_on(gpus), None, names)
