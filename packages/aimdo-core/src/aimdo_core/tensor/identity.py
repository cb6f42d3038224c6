"""Gives a tensor other values, and another class, for all who hold it."""

import functools
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from aimdo_core.base.interrupts import then_always
from aimdo_core.torch_compat import internals

OUR_ATTRIBUTES = (
    *("_weight", "_plain", "_ticket", "_view", "_geometry", "_handle", "_bare"),
    *(internals.IS_PARAMETER, internals.STATIC_MARK),
)


def users_attributes(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in OUR_ATTRIBUTES}


def own_class(tensor: torch.Tensor) -> type[torch.Tensor] | None:
    """The user's class that it has, or stands in for, if that is one that holds its own bytes."""
    kind = type(tensor)
    if hasattr(tensor, "_weight"):
        return getattr(kind, "_proxied_class", None)
    return kind if holds_own_bytes(kind) else None


@functools.cache
def holds_own_bytes(kind: type[torch.Tensor]) -> bool:
    """As opposed to torch's own classes, and to those that wrap other tensors."""
    return (
        kind not in (torch.Tensor, nn.Parameter)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and kind.__basicsize__ == torch.Tensor.__basicsize__  # or it has slots, and cannot change
    )


def wrap_like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, with the class, the flags and the attributes of `original`."""
    kind = own_class(original)
    with internals.inference_mode(False), internals.without_subclass_functions():
        is_parameter, requires_grad = isinstance(original, nn.Parameter), original.requires_grad
        if hasattr(values, "_weight"):
            wrapped = values.as_proxy_for(kind) if kind else values  # type: ignore[attr-defined]
            wrapped.requires_grad = requires_grad
        elif kind:
            wrapped = internals.make_subclass(kind, values, requires_grad)
        elif is_parameter:
            wrapped = nn.Parameter(values, requires_grad)
        else:
            wrapped = values.detach()
    if is_parameter != isinstance(wrapped, nn.Parameter):
        setattr(wrapped, internals.IS_PARAMETER, is_parameter)
    vars(wrapped).update(users_attributes(original))
    return wrapped


def _pass_gradient_on(replacement: weakref.ref[torch.Tensor], former: torch.Tensor) -> None:
    grad, former.grad, tensor = former.grad, None, replacement()
    if grad is not None and tensor is not None and tensor.requires_grad:
        torch.autograd.backward(tensor, grad.to(tensor.device, tensor.dtype))


def swap_tensor(tensor: torch.Tensor, replacement: torch.Tensor) -> bool:
    """Turns `tensor` into `replacement`, as `Module.to` would, so that an optimiser still has it.

    Unlike torch's swap, it lets views and graphs live on: they keep the former tensor, whose
    gradients are passed on. False if torch still refuses, as for another thread's autocast.
    """
    with internals.without_subclass_functions():
        if _swap(tensor, replacement):
            return True
        torch.clear_autocast_cache()
        return _swap(tensor, replacement)


def _swap(tensor: torch.Tensor, replacement: torch.Tensor) -> bool:
    grad = tensor.grad if tensor.is_leaf else None
    if grad is not None:
        replacement.grad = grad.to(replacement.device, replacement.dtype)
    hooks = {name: table for name in internals.HOOK_TABLES if (table := getattr(tensor, name))}
    was_held = internals.holders_of(tensor) > 1
    former, implementation = replacement, internals.tensor_identity(tensor)
    classes, attributes = (former.__class__, tensor.__class__), (former.__dict__, tensor.__dict__)

    def follow() -> None:
        is_swapped = internals.tensor_identity(tensor) != implementation
        if is_swapped:
            tensor.__class__, former.__class__ = classes
            tensor.__dict__, former.__dict__ = attributes
        for name, table in hooks.items():
            setattr(tensor if is_swapped else replacement, name, table)

    try:
        then_always(lambda: internals.swap_implementations(tensor, replacement), follow)
    except RuntimeError:
        return False
    if was_held and former.is_leaf and former.requires_grad:
        former.grad = None
        for name in hooks:  # they run once, when the gradient reaches the replacement
            setattr(former, name, OrderedDict())
        setattr(former, internals.HOOK_TABLES[1], None)
        former.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
            functools.partial(_pass_gradient_on, weakref.ref(tensor))
        )
    return True
