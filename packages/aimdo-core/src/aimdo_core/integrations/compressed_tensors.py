"""compressed-tensors, which in a model's first call decompresses every layer, and puts it under its
own offloading."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.base.patching import Patch
from aimdo_core.device.device import Device
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.modules.unread_results import UnreadResults
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.source import Source
from aimdo_core.tensor.offloaded import OffloadedTensor, wrap
from aimdo_core.torch_compat.internals import inference_mode, own_parameters
from aimdo_core.torch_compat.plain_tensors import same_bytes
from aimdo_core.weights.weight import Weight

from .takeover import Takeover, drop_needless_forward, home_of, refusal

OFFLOAD = "compressed_tensors.offload"
COMPRESSOR = "compressed_tensors.compressors.model_compressors.model_compressor"
_DECOMPRESSORS = [
    f"compressed_tensors.compressors.{folder}.base:{name}Compressor.decompress"
    for folder, name in (
        ("pack_quantized", "PackedQuantization"),
        ("naive_quantized", "NaiveQuantization"),
        ("nvfp4", "NVFP4Packed"),
        ("mxfp8", "MXFP8Quantization"),
        ("mxfp6", "MXFP6Packed"),
    )
]
State = dict[str, Any]


def take_over(module: nn.Module, takeover: Takeover) -> None:
    """For a model that has run already."""
    layers = sys.modules.get(f"{OFFLOAD}.module")
    for part in module.modules() if layers else ():
        if layers and isinstance(own_parameters(part), layers.OffloadCache):
            takeover.will_change(vars(part))
            layers.remove_module_offload(part)
            drop_needless_forward(part)


def _convert_hooks(convert: Callable[..., Any], model: nn.Module) -> Any:
    return ({}, None) if home_of(model) else convert(model)


def _offload_layer(offload: Callable[..., Any], layer: nn.Module, *args: Any, **more: Any) -> Any:
    if home_of(layer):
        raise refusal("compressed-tensors' offloading", layer)
    return offload(layer, *args, **more)


def _largest(state: State) -> str:
    return max(state, key=lambda name: 0 if state[name] is None else state[name].nbytes)


def _as_derived(
    decompress: Callable[[State], State], state: State, stored: Source, true: Tensor, device: Device
) -> Source | None:
    """The weight as a function of the largest tensor's bytes, if the device then gives `true`. The
    others are scales, of which the device keeps a copy."""
    name = _largest(state)
    dtype, shape = state[name].dtype, state[name].shape
    if not (type(true) is Tensor and true.is_contiguous() and true.nbytes > stored.size):
        return None
    with inference_mode(False):
        # The library reads a shape on the host, and would wait for the device each time.
        others = {
            key: each.detach().to(
                "cpu" if key == "weight_shape" else device.torch_device, copy=True
            )
            for key, each in state.items()
            if key not in (name, "bias") and each is not None
        }
        result = torch.empty(true.nbytes, dtype=torch.uint8, device=device.torch_device)

    def derive(values: Tensor, result: Tensor) -> None:
        weight = decompress({**others, name: values.view(dtype).view(shape)})["weight"]
        result.view(weight.dtype).view(weight.shape).copy_(weight)

    source = Derived(stored, true.nbytes, derive, device)
    source.fill(device, result)
    return source if same_bytes(result.to(true.device), true.view(-1).view(torch.uint8)) else None


def _decompress(stock: Any, compressor: type, state: State, *args: Any, **kwargs: Any) -> State:
    """If the packed tensor is offloaded, and in its file, the result is derived from it."""
    decompress = partial(_call, stock, compressor, args, kwargs)
    result, packed = decompress(state), state[_largest(state)] if state else None
    if type(packed) is not OffloadedTensor or "weight" not in result or not packed.is_contiguous():
        return result
    old, true = packed._weight, result["weight"]
    if old.catch_up() or old.source.takes_ram or old.source.unpack or packed.nbytes != old.size:
        return result
    if not (source := _as_derived(decompress, state, old.source, true, old.model.device)):
        return result
    weight = Weight(old.model, f"{old.name.rpartition('.')[0]}.weight", source, views=[true])
    return {**result, "weight": wrap(weight, true, 0)}


def _call(stock: Any, compressor: type, args: Any, kwargs: Any, state: State) -> State:
    result: State = stock(compressor, state, *args, **kwargs)
    return result


def loader_patches(unread: UnreadResults, is_loading: Callable[[], bool]) -> list[Patch]:
    """For `dequantize=True`, with which transformers decompresses each weight as it reads it."""

    def decompress_on_host(
        stock: Any, compressor: type, state: State, *args: Any, **kwargs: Any
    ) -> State:
        decompress = partial(_call, stock, compressor, args, kwargs)
        result, packed = decompress(state), state[_largest(state)] if state else None
        if packed is None or not is_loading():
            return result
        true, stored = result.get("weight"), unread.source_of(packed)
        if true is None or true.nbytes < MIN_WEIGHT_BYTES or not isinstance(stored, Extent):
            return result
        if not (source := _as_derived(decompress, state, stored, true, unread.device)):
            return result
        return {**result, "weight": unread.tensor_of(source, true.shape, true.dtype)}

    return [Patch(each, decompress_on_host) for each in _DECOMPRESSORS]


PATCHES = (
    *(Patch(each, _decompress) for each in _DECOMPRESSORS),
    Patch(f"{COMPRESSOR}:from_accelerate", _convert_hooks),
    Patch(f"{OFFLOAD}.dispatch:offload_module", _offload_layer),
)
