"""compressed-tensors, which puts every layer under its own offloading in a model's first call."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from aimdo_core.base.patching import Patch
from aimdo_core.torch_compat.internals import own_parameters

from .takeover import Takeover, drop_needless_forward, home_of, refusal

OFFLOAD = "compressed_tensors.offload"
COMPRESSOR = "compressed_tensors.compressors.model_compressors.model_compressor"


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


PATCHES = (
    Patch(f"{COMPRESSOR}:from_accelerate", _convert_hooks),
    Patch(f"{OFFLOAD}.dispatch:offload_module", _offload_layer),
)
