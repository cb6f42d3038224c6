"""Times an operation beside comfy-kitchen's back ends, and the card's own copy."""

import functools
import itertools
import time
import timeit
from collections import deque
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._integrations import kitchen
from .._runtime.targets import INTERPRETED, target_of
from .cases import Case
from .checking import copied

PEERS = ("cuda", "hip", "triton", "eager")
COPIED_BYTES = 1 << (20 if INTERPRETED else 28)
RUNS, CALLS, COPIES_AHEAD = 5, 16, 32
# Calls take turns with this many sets of tensors, or the GPU's cache would hold them.
SETS = 4


class Times(NamedTuple):
    """The seconds that a call takes each of them. Calls in a row take the longer of the two."""

    gpu: float
    host: float


@functools.cache
def _large_copy(device: torch.device) -> Callable[[], object]:
    source, target = torch.empty(2, COPIED_BYTES, dtype=torch.uint8, device=device)
    return lambda: target.copy_(source)


def times_of(work: Callable[[], object], device: torch.device) -> Times:
    """The calls queue behind some copies, so that the GPU need not wait for the host."""
    if INTERPRETED:
        return Times(*[timeit.timeit(work, number=1)] * 2)
    runs, results = [], deque[object](maxlen=SETS - 1)
    for _ in range(1 + RUNS):
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        for _ in range(COPIES_AHEAD):
            _large_copy(device)()
        start.record()
        began = time.perf_counter()
        results.extend(work() for _ in range(CALLS))
        host_seconds = time.perf_counter() - began
        end.record()
        end.synchronize()
        runs.append((start.elapsed_time(end) / 1000 / CALLS, host_seconds / CALLS))
    return Times(*map(median, zip(*runs[1:], strict=True)))


def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    return 2 * COPIED_BYTES / times_of(_large_copy(device), device).gpu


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
    registry = kitchen.module().registry
    if case.name == kitchen.FP8_PRODUCT:
        stock = functools.partial(kitchen.module(case.name).scaled_mm_v2, out_dtype=torch.bfloat16)
        has_one = target_of(device).multiplies_fp8 or kitchen.hip_multiplies_on(device)
        return {"kitchen": stock} if has_one else {}
    return {
        peer: registry.get_implementation(case.name, backend=peer)
        for peer in PEERS
        if registry.validate_backend_for_call(peer, case.name, case.arguments).success
    }


def measure(case: Case, device: torch.device) -> tuple[Times, int, dict[str, Times]]:
    """Our times, the bytes that we must read and write, and each peer's times."""
    fixed = {key: case.arguments[key] for key in case.arguments.keys() & {"h"}}
    sets = itertools.cycle([copied(case.arguments) | fixed for _ in range(SETS)])

    def timed(function: Any) -> Times:
        return times_of(lambda: function(**next(sets)), device)

    ours: Any = _ops.function(case.name)
    result = ours(**case.arguments)
    moved = (*case.arguments.values(), *(result if isinstance(result, tuple) else [result]))
    size = sum(each.nbytes for each in moved if isinstance(each, Tensor))
    return timed(ours), size, {peer: timed(each) for peer, each in peers_of(case, device).items()}
