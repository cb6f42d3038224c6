"""Times an operation beside comfy-kitchen's back ends, and the card's own copy."""

import functools
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import Tensor

from . import _kitchen
from ._calls import plans
from ._cases import Case
from ._targets import INTERPRETED, target_of

PEERS = ("cuda", "hip", "triton", "eager")
COPIED_BYTES = 1 << (20 if INTERPRETED else 28)
RUNS, CALLS = (1, 1) if INTERPRETED else (5, 20)


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    """Of calls in a row, as a model makes them: so the host's time counts where it is the limit."""
    wait = torch.get_device_module(device).synchronize
    times = []
    for _ in range(1 + RUNS):
        wait(device)
        began = time.perf_counter()
        for _ in range(CALLS):
            work()
        wait(device)
        times.append((time.perf_counter() - began) / CALLS)
    return median(times[1:])


def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.empty(2, COPIED_BYTES, dtype=torch.uint8, device=device)
    return 2 * COPIED_BYTES / seconds_for(lambda: target.copy_(source), device)


def _diffusers_blocks(data: Tensor, kind: str, dtype: torch.dtype) -> Any:
    utils, gguf = import_module("diffusers.quantizers.gguf.utils"), import_module("gguf")
    weight = utils.GGUFParameter(data, quant_type=gguf.GGMLQuantizationType[kind])
    return utils.dequantize_gguf_tensor(weight).to(dtype)


def peers_of(case: Case, device: torch.device) -> dict[str, Callable[..., Any]]:
    if case.name == "dequantize_gguf":
        return (
            {"diffusers": _diffusers_blocks} if find_spec("diffusers") and find_spec("gguf") else {}
        )
    if not find_spec("comfy_kitchen"):
        return {}
    registry = _kitchen.module().registry
    if case.name == _kitchen.FP8_PRODUCT:
        stock = functools.partial(_kitchen.module(case.name).scaled_mm_v2, out_dtype=torch.bfloat16)
        has_one = target_of(device).multiplies_fp8 or _kitchen.hip_multiplies_on(device)
        return {"kitchen": stock} if has_one else {}
    return {
        peer: registry.get_implementation(case.name, backend=peer)
        for peer in PEERS
        if registry.validate_backend_for_call(peer, case.name, case.arguments).success
    }


def measure(case: Case, device: torch.device) -> tuple[float, int, dict[str, float]]:
    """Our seconds, the bytes that we must read and write, and each peer's seconds."""

    def ours() -> Any:
        return plans[case.name](**case.arguments)()

    result = ours()
    moved = (*case.arguments.values(), *(result if isinstance(result, tuple) else [result]))
    peers = {
        peer: seconds_for(functools.partial(function, **case.arguments), device)
        for peer, function in peers_of(case, device).items()
    }
    size = sum(each.nbytes for each in moved if isinstance(each, Tensor))
    return seconds_for(ours, device), size, peers
