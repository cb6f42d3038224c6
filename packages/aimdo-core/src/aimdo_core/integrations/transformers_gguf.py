"""transformers dequantises a GGUF file as it loads it. Under these patches, the device does.

It has two loaders: one that uses the gguf package and numpy, and one of its own in torch.
"""

import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.modules.converter import LoadContext
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.packing.gguf import Format, dequantised
from aimdo_core.sources.casts import cast_of
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.parts import extent_over

from .gguf import Files, run_of

IN_NUMPY = "transformers.modeling_gguf_pytorch_utils"
IN_TORCH = "transformers.integrations.gguf"
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16}
# Our wrapper's two, and its caller's.
_FRAMES_TO_CALLER = 3


def _in_torch(number: int, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if not (find_spec(IN_TORCH) and find_spec(f"{IN_TORCH}.dequant")):
        return None
    dequant = import_module(f"{IN_TORCH}.dequant")
    if number not in dequant.GGML_BLOCK:
        return None
    return lambda stored: dequant.dequantize(stored, number, dtype)


@functools.cache
def _numpy_format(kind: Any) -> Format:
    gguf, numpy = sys.modules["gguf"], sys.modules["numpy"]

    def on_host(stored: torch.Tensor) -> torch.Tensor:
        with numpy.errstate(all="ignore"):
            blocks = stored.numpy().reshape(-1, size)
            return torch.as_tensor(gguf.quants.dequantize(blocks, kind))

    values, size = gguf.GGML_QUANT_SIZES[kind]
    in_torch = _in_torch(int(kind), torch.float32)
    return Format(kind.name, values, size, torch.float32, on_host, in_torch)


@functools.cache
def _torch_format(number: int, dtype: torch.dtype) -> Format:
    dequant, function = import_module(f"{IN_TORCH}.dequant"), _in_torch(number, dtype)
    assert function
    values, size = dequant.GGML_BLOCK[number]
    return Format(dequant.GGML_NAME[number], values, size, dtype, function, function)


def _is_called_by(module: str) -> bool:
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), _FRAMES_TO_CALLER + 1)
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)


class _Loader:
    def __init__(self, context: LoadContext, is_loading: Callable[[], bool]) -> None:
        self._origins, self._unread, self._is_loading = context.origins, context.unread, is_loading
        self._files = Files()
        self._halves: dict[str, dict[str, torch.Tensor]] = {}

    def dequantise(self, stock: Any, data: Any, kind: Any) -> Any:
        """Only transformers is known to do with an array what ours can leave unread."""
        from .unread_array import UnreadArray

        numpy, device = sys.modules["numpy"], self._unread.device
        is_ours = self._is_loading() and isinstance(data, numpy.memmap) and _is_called_by(IN_NUMPY)
        if not (is_ours and data.ndim > 1 and kind.name != "F32"):
            return stock(data, kind)
        if not (run := run_of(self._origins, self._files, data)):
            return stock(data, kind)
        stored = extent_over("a weight", [run])
        if kind.name in _FLOATS:
            whole = cast_of(stored, _FLOATS[kind.name], torch.float32, device)
        else:
            whole = dequantised(stored, _numpy_format(kind), device)
        if not isinstance(whole, Derived) or whole.size < MIN_WEIGHT_BYTES:
            return stock(data, kind)
        rows = numpy.arange(data.size // data.shape[-1]).reshape(data.shape[:-1])
        width = whole.size // (rows.size * torch.float32.itemsize)
        return UnreadArray(whole, run, rows, width, lambda: stock(data, kind))

    def from_numpy(self, stock: Any, array: Any) -> Any:
        arrays = sys.modules.get(f"{__package__}.unread_array")
        if not (arrays and isinstance(array, arrays.UnreadArray)):
            return stock(array)
        source = array.source()
        if not source:
            return stock(array.values)
        return self._unread.tensor_of(source, array.shape, torch.float32)

    def set_experts(
        self, stock: Any, processor: Any, weights: Any, parsed: Any, name: str, part: str
    ) -> None:
        """It would copy the gate's and the up projection's rows into a tensor of zeros."""
        if part == "down" or not self._is_loading():
            stock(processor, weights, parsed, name, part)
            return
        halves = self._halves.setdefault(name, {})
        halves[part] = torch.from_numpy(sys.modules["numpy"].copy(weights))
        if halves.keys() == {"gate", "up"}:
            parsed["tensors"][name] = torch.cat([halves["gate"], halves["up"]], 1)
            del self._halves[name]

    def dequantise_blocks(
        self, stock: Any, blocks: Any, number: int, rows: int, width: int, dtype: Any, *more: Any
    ) -> Any:
        stored = self._unread.source_of(blocks) if self._is_loading() and not more else None
        whole = stored and dequantised(stored, _torch_format(number, dtype), self._unread.device)
        if not (whole and whole.size >= MIN_WEIGHT_BYTES):
            return stock(blocks, number, rows, width, dtype, *more)
        return self._unread.tensor_of(whole, (rows, width), dtype)


def loader_patches(context: LoadContext, is_loading: Callable[[], bool]) -> list[Patch]:
    loader = _Loader(context, is_loading)
    mixtures = ("Qwen2MoeTensorProcessor", "MiniMaxM2TensorProcessor")
    return [
        Patch("gguf:dequantize", loader.dequantise),
        Patch("torch:from_numpy", loader.from_numpy),
        *(
            Patch(f"{IN_NUMPY}:{each}._set_moe_expert_tensor", loader.set_experts)
            for each in mixtures
        ),
        Patch(f"{IN_TORCH}.gguf_conversion_mapping:dequantize_blocks", loader.dequantise_blocks),
    ]
