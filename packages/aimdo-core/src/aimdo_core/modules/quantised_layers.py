"""A fast path for quantised layers whose library's code is known only to read their weight.

For one call such a layer gets a plain tensor of its own class, over leased memory. That saves a
dispatch for each view of it, which would make the host the limit. Other layers are only slower.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.engine.lease import Lease, release_all
from aimdo_core.tensor.identity import users_attributes
from aimdo_core.tensor.offloaded import OffloadedTensor, plain_at
from aimdo_core.tensor.subclasses import SubclassProxy
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import may_be_compiled, never_compiled, starts_no_graph
from aimdo_core.weights.leasing import abandon_operation, lease_all
from aimdo_core.weights.materialising import this_thread
from aimdo_core.weights.weight import Weight

from .forwards import Forward
from .torch_layers import would_be_saved

Condition = Callable[[nn.Module], bool]

# By the Python module and the name of a `forward`.
_readers: dict[tuple[str, str], Condition] = {}


def trust(module: str, name: str, condition: Condition = lambda layer: True) -> None:
    """Under that condition, and without gradients, it neither keeps its weight nor changes it."""
    _readers[module, name] = condition


def short_cut_for(module: nn.Module, general: Forward) -> Forward:
    """By its file too, since wrappers copy a function's name."""
    stock = type(module).forward
    home = getattr(stock, "__module__", "")
    condition = _readers.get((home, getattr(stock, "__qualname__", "")))
    if not condition or stock.__code__.co_filename != sys.modules[home].__file__:
        return general

    @starts_no_graph
    def direct(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (may_be_compiled() or kwargs or len(args) != 1):
            output = _call(stock, condition, layer, args[0])
            if output is not None:
                return output
        return general(layer, *args, **kwargs)

    return direct


def _offloaded_in(attributes: dict[str, Any]) -> dict[str, OffloadedTensor]:
    return {name: each for name, each in attributes.items() if type(each) is OffloadedTensor}


@never_compiled
def _call(stock: Forward, condition: Condition, layer: nn.Module, input: Any) -> Any:
    """None if it has to go the general way."""
    table = internals.own_parameters(layer)
    tensor, bias = table.get("weight"), table.get("bias")
    if (
        not isinstance(tensor, SubclassProxy)
        or type(input) is not torch.Tensor
        or type(layer).forward is not stock
        or isinstance(bias, OffloadedTensor)
        or internals.function_mode_is_on()
        or internals.dispatch_mode_count()
        or internals.transform_is_on()
        or (torch.is_grad_enabled() and would_be_saved(input, tensor._bare, bias))
        or not tensor._weight.tried
        or tensor._weight.model.learning
        or this_thread.materialisations
        or not condition(layer)
    ):
        return None
    attributes = users_attributes(tensor)
    # Its scales are attributes of one of its attributes.
    parts = {
        name: inner
        for name, value in attributes.items()
        if hasattr(value, "__dict__")
        and not callable(value)
        and (inner := _offloaded_in(vars(value)))
    }
    scales = (each._weight for inner in parts.values() for each in inner.values())
    weights = [tensor._weight, *scales]
    try:
        leases = lease_all(weights)
        output = None
        if len(leases) == len(weights):
            plain = _plain(tensor, attributes, parts, leases)
            this_thread.plain = (tensor, plain)
            try:
                output = stock(layer, input)
            finally:
                this_thread.plain = None
        release_all(leases.values())
    except BaseException:
        abandon_operation(tensor._weight.model.device)
        raise
    return output


def _plain(
    tensor: SubclassProxy,
    attributes: dict[str, Any],
    parts: dict[str, dict[str, OffloadedTensor]],
    leases: dict[Weight, Lease],
) -> torch.Tensor:
    def leased(each: OffloadedTensor) -> torch.Tensor:
        return plain_at(each, leases[each._weight].address)

    for name, inner in parts.items():
        duplicate = object.__new__(type(attributes[name]))
        vars(duplicate).update(
            vars(attributes[name]), **{key: leased(t) for key, t in inner.items()}
        )
        attributes[name] = duplicate
    plain: torch.Tensor = internals.make_subclass(tensor._proxied_class, leased(tensor._bare))
    plain.__dict__ = attributes
    return plain
