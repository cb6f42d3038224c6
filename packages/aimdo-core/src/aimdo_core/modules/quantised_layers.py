"""A fast path for quantised layers whose library's code is known only to read their weight.

For one call such a layer gets a plain tensor of its own class, over leased memory. That saves a
dispatch for each view of it, which would make the host the limit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from aimdo_core.tensor.identity import users_attributes
from aimdo_core.tensor.offloaded import OffloadedTensor, plain_at
from aimdo_core.tensor.subclasses import SubclassProxy
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.weights.leasing import Leases, run_leased
from aimdo_core.weights.materialising import any_materialised

from .fast_paths import Builder, trying, would_be_seen
from .forwards import Forward, class_forward
from .materialising_dicts import substitution

Condition = Callable[[nn.Module], bool]


def only_reading(condition: Condition = lambda layer: True) -> Builder:
    """Under that condition, and without gradients, it neither keeps its weight nor changes it."""

    def build(layer: nn.Module, general: Forward, given: Forward | None) -> Forward | None:
        if given or general is class_forward:  # as it is with no quantised weight
            return None
        return trying(partial(_call, type(layer).forward, condition), general)

    return build


def _offloaded_in(attributes: dict[str, Any]) -> dict[str, OffloadedTensor]:
    return {name: each for name, each in attributes.items() if type(each) is OffloadedTensor}


@never_compiled
def _call(stock: Forward, condition: Condition, layer: nn.Module, input: Any) -> Any:
    table = internals.own_parameters(layer)
    tensor, bias = table.get("weight"), table.get("bias")
    if (
        not isinstance(tensor, SubclassProxy)
        or type(layer).forward is not stock
        or isinstance(bias, OffloadedTensor)
        or would_be_seen(input, tensor._bare, bias)
        or not tensor._weight.tried
        or tensor._weight.model.segments.learning
        or any_materialised()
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

    def call(leases: Leases) -> Any:
        if len(leases) < len(weights):
            return None
        try:
            substitution.pair = (tensor, _plain(tensor, attributes, parts, leases))
            return stock(layer, input)
        finally:
            substitution.pair = None

    return run_leased(weights, call)


def _plain(
    tensor: SubclassProxy,
    attributes: dict[str, Any],
    parts: dict[str, dict[str, OffloadedTensor]],
    leases: Leases,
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
