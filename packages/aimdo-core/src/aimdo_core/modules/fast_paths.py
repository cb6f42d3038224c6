"""The registry of `forward`s that spare a layer the cost of dispatch.

Each is for one `forward` whose code we know, and gives way to the general one whenever anything
else could see a plain tensor over our memory. Layers with none are only slower.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import may_be_compiled, starts_no_graph

from .forwards import Forward

# Given a layer, its general way, and the instance `forward` that a library has given it, if any.
Builder = Callable[[nn.Module, Forward, Forward | None], Forward | None]

_grad_is_on, _transform_is_on = torch.is_grad_enabled, internals.transform_is_on
_function_mode_is_on, _mode_count = internals.function_mode_is_on, internals.dispatch_mode_count
_forward_ad_is_on = internals.forward_ad_is_on
_builders: dict[str, list[Builder]] = defaultdict(list)


def name_of(function: Any) -> str:
    """As "module:Class.method". By its globals, since wrappers copy a function's `__module__`."""
    home = getattr(function, "__globals__", {}).get("__name__")
    return f"{home}:{getattr(function, '__qualname__', '')}"


def register(forward: str, builder: Builder) -> None:
    _builders[forward].append(builder)


def fast_path_for(layer: nn.Module, general: Forward, given: Forward | None) -> Forward | None:
    builders = _builders.get(name_of(type(layer).forward), ())
    return next(filter(None, (build(layer, general, given) for build in builders)), None)


def trying(attempt: Forward, general: Forward, argument_count: int = 1) -> Forward:
    """`attempt` returns None if the call has to go the general way."""

    @starts_no_graph
    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (may_be_compiled() or kwargs or len(args) != argument_count):
            output = attempt(layer, *args)
            if output is not None:
                return output
        return general(layer, *args, **kwargs)

    return forward


def would_be_seen(input: Any, weight: Tensor, bias: Tensor | None) -> bool:
    """By a subclass, a mode, a transform or autograd."""
    if type(input) is not Tensor or _function_mode_is_on() or _mode_count() or _transform_is_on():
        return True
    if _forward_ad_is_on():  # the weight may have a tangent, even under `no_grad`
        return True
    return _grad_is_on() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
