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

from .device_maps import DEVICE_MAP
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
Derive = Callable[[Source, Device], Source | None]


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
    decompress: Callable[[State], State], state: State, true: Tensor, stored: Source, device: Device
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


def _patches(derived: Callable[[Tensor, Tensor, Derive], Tensor | None]) -> list[Patch]:
    """`derived` takes the packed tensor and the true one, and may give what stands for that."""

    def decompress(stock: Any, compressor: type, state: State, *args: Any, **kwargs: Any) -> State:
        def call(state: State) -> Any:
            return stock(compressor, state, *args, **kwargs)

        result: State = call(state)
        if not state or (true := result.get("weight")) is None:
            return result
        weight = derived(state[_largest(state)], true, partial(_as_derived, call, state, true))
        return result if weight is None else {**result, "weight": weight}

    return [Patch(each, decompress) for each in _DECOMPRESSORS]


def _offloaded(packed: Tensor, true: Tensor, derive: Derive) -> Tensor | None:
    if type(packed) is not OffloadedTensor or not packed.is_contiguous():
        return None
    old = packed._weight
    if old.catch_up() or old.source.takes_ram or old.source.unpack or packed.nbytes != old.size:
        return None
    if not (source := derive(old.source, old.model.device)):
        return None
    weight = Weight(old.model, f"{old.name.rpartition('.')[0]}.weight", source, views=[true])
    return wrap(weight, true, 0)


def loader_patches(unread: UnreadResults, is_loading: Callable[[], bool]) -> list[Patch]:
    """For `dequantize=True`, with which transformers decompresses each weight as it loads."""

    def unread_result(packed: Tensor, true: Tensor, derive: Derive) -> Tensor | None:
        stored = unread.source_of(packed) if is_loading() else None
        if true.nbytes < MIN_WEIGHT_BYTES or not isinstance(stored, Extent):
            return None
        source = derive(stored, unread.device)
        return unread.tensor_of(source, true.shape, true.dtype) if source else None

    def convert_hooks(convert: Callable[..., Any], model: nn.Module) -> Any:
        """Its offloading reads every weight that it is given."""
        return ({}, None) if is_loading() and DEVICE_MAP not in vars(model) else convert(model)

    return [*_patches(unread_result), Patch(f"{COMPRESSOR}:from_accelerate", convert_hooks)]


PATCHES = (
    *_patches(_offloaded),
    Patch(f"{COMPRESSOR}:from_accelerate", _convert_hooks),
    Patch(f"{OFFLOAD}.dispatch:offload_module", _offload_layer),
)
