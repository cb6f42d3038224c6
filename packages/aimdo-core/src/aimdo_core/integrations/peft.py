"""peft's LoRA on a parameter, which is how it adapts fused experts.

During each call it parametrises the stack, by a module that adds the update to all of it.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.modules.inventory import weights_behind
from aimdo_core.tensor import adapted
from aimdo_core.tensor.slices import may_be_routed
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import tensors_in
from aimdo_core.torch_compat.compile_guards import may_be_compiled, never_compiled, starts_no_graph
from aimdo_core.weights.weight import Weight

LAYERS = "peft.tuners.lora.layer"
Forward = Callable[..., Any]


@never_compiled
def _stacks_in_inference(layer: Any, arguments: Any) -> list[Weight]:
    """Those that this call adapts with no need of gradients, and that a cache might serve."""
    stacks = list(filter(may_be_routed, weights_behind([layer.get_param()])))
    if not stacks or layer.disable_adapters or layer.merged:
        return []
    if not any(name in layer.lora_A for name in layer.active_adapters):
        return []
    inputs = chain(tensors_in(arguments, torch.Tensor), layer.parameters())
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        return []
    return [] if internals.transform_is_on() or internals.forward_ad_is_on() else stacks


@never_compiled
def _warn_if_traced(stacks: list[Weight]) -> None:
    if stacks:
        adapted.warn_of_whole_stacks("it runs under torch.compile or a dispatch mode")


@starts_no_graph
def _call_layer(stock: Forward, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return stock(layer, *args, **kwargs)
    stacks = _stacks_in_inference(layer, (args, kwargs))
    if may_be_compiled() or internals.dispatch_mode_count():
        _warn_if_traced(stacks)
        return stock(layer, *args, **kwargs)
    # Even with no stacks: peft holds the results of the layers that this one wraps until it ends.
    return adapted.run_adapter(partial(stock, layer, *args, **kwargs), stacks, (args, kwargs))


@starts_no_graph
def _parametrise(stock: Forward, proxy: Any, stack: torch.Tensor) -> Any:
    if may_be_compiled():
        return stock(proxy, stack)
    return adapted.adapt(partial(stock, proxy), stack)


PATCHES = (
    Patch(f"{LAYERS}:ParamWrapper.forward", _call_layer),
    # For one adapter; and for several at once, or for any in older versions.
    Patch(f"{LAYERS}:_LoraFactorsProxy.forward", _parametrise),
    Patch(f"{LAYERS}:_LoraParameterProxy.forward", _parametrise),
)
