"""diffusers' layerwise casting, whose hook widens a layer before each call and narrows it after.

modules/casts.py serves any such hook. For a linear layer that has no other, one cast does the same
at a fraction of the host's time.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from aimdo_core.modules.fast_paths import name_of, register, trying
from aimdo_core.modules.forwards import Forward, given_forward
from aimdo_core.modules.torch_layers import LINEAR
from aimdo_core.sources.casts import loses_nothing
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled

from .diffusers import REGISTRY

_KIND = ("diffusers.hooks.layerwise_casting", "LayerwiseCastingHook")


def _only_hook(layer: nn.Module, wrapper: Forward) -> Any:
    """The casting hook, if `wrapper` is nothing but that round torch's own method."""
    hooks = getattr(vars(layer).get(REGISTRY), "hooks", {})
    hook = next(iter(hooks.values())) if len(hooks) == 1 else None
    inner = getattr(wrapper, "__wrapped__", None)
    is_stock = getattr(inner, "__func__", None) is nn.Linear.forward and name_of(inner) == LINEAR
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


def _build(layer: nn.Module, general: Forward, given: Forward | None) -> Forward | None:
    return _forward if given and general is given_forward and _only_hook(layer, given) else None


_forward = trying(_call, given_forward, 2)
register(LINEAR, _build)
