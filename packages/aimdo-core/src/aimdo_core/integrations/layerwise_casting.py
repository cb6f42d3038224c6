"""diffusers' layerwise casting, whose hook widens a layer before each call and narrows it after.

modules/casts.py serves any such hook. For a linear layer that has no other, one cast does the same
at a fraction of the host's time.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from aimdo_core.modules.casts import loses_nothing
from aimdo_core.modules.forwards import Forward
from aimdo_core.modules.torch_layers import is_torchs
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import may_be_compiled, never_compiled, starts_no_graph

from .diffusers import REGISTRY

_KIND = ("diffusers.hooks.layerwise_casting", "LayerwiseCastingHook")


def _only_hook(layer: nn.Module, wrapper: Forward) -> Any:
    """The casting hook, if `wrapper` is nothing but that round torch's own method."""
    hooks = getattr(vars(layer).get(REGISTRY), "hooks", {})
    hook = next(iter(hooks.values())) if len(hooks) == 1 else None
    inner = getattr(wrapper, "__wrapped__", None)
    is_stock = getattr(inner, "__func__", None) is nn.Linear.forward and is_torchs(inner, nn.Linear)
    is_casting = (type(hook).__module__, type(hook).__name__) == _KIND
    return hook if is_stock and is_casting else None


@never_compiled
def _call(layer: nn.Module, wrapper: Forward, input: torch.Tensor) -> torch.Tensor | None:
    hook, parameters = _only_hook(layer, wrapper), internals.own_parameters(layer)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if (
        not hook
        or type(weight) is not OffloadedTensor
        or torch.is_grad_enabled()
        or internals.forward_ad_is_on()
        or any(each.dtype != hook.storage_dtype for each in parameters.values() if each is not None)
        or not loses_nothing(hook.storage_dtype, hook.compute_dtype)
    ):
        return None
    # Products choose their kernels by whether the weight requires gradients.
    with internals.inference_mode(False):
        internals.set_grad_enabled(False)
        widened = weight.to(hook.compute_dtype).requires_grad_(weight.requires_grad)
    return functional.linear(input, widened, None if bias is None else bias.to(hook.compute_dtype))


@starts_no_graph
def _forward(layer: nn.Module, wrapper: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not (may_be_compiled() or kwargs or len(args) != 1):
        output = _call(layer, wrapper, args[0])
        if output is not None:
            return output
    return wrapper(*args, **kwargs)


def short_cut_round(layer: nn.Module, wrapper: Forward) -> Forward | None:
    return _forward if _only_hook(layer, wrapper) else None
