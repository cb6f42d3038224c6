"""Gives a tensor other values, and another class, for all who hold it."""

import functools
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from aimdo_core.torch_compat import internals

_OURS = ("_weight", "_plain", internals.IS_PARAMETER)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OURS}


def dressed_like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, dressed as `original` is: a parameter or not, with its flag and attributes."""
    with torch.inference_mode(False):
        if hasattr(values, "_weight"):
            dressed = values.requires_grad_(original.requires_grad)
            setattr(dressed, internals.IS_PARAMETER, isinstance(original, nn.Parameter))
        elif isinstance(original, nn.Parameter):
            dressed = nn.Parameter(values, original.requires_grad)
        else:
            dressed = values.detach()
    vars(dressed).update(users_attributes(original))
    return dressed


def _pass_gradient_on(heir: weakref.ref[torch.Tensor], former: torch.Tensor) -> None:
    grad, former.grad, tensor = former.grad, None, heir()
    if grad is not None and tensor is not None and tensor.requires_grad:
        torch.autograd.backward(tensor, grad.to(tensor.device, tensor.dtype))


def become(tensor: torch.Tensor, replacement: torch.Tensor) -> bool:
    """Turns `tensor` into `replacement`, as `Module.to` would, so that an optimiser still has it.

    Unlike torch's swap, it lets views and graphs live on: they keep the former tensor, whose
    gradients are passed on. False if torch still refuses, as while autocast has a cast of it.
    """
    grad = tensor.grad if tensor.is_leaf else None
    if grad is not None:
        replacement.grad = grad.to(replacement.device, replacement.dtype)
    hooks = {name: table for name in internals.HOOK_TABLES if (table := getattr(tensor, name))}
    was_held = internals.holders_of(tensor) > 1
    try:
        internals.swap_implementations(tensor, replacement)
    except RuntimeError:
        for name, table in hooks.items():
            setattr(replacement, name, table)
        return False
    former = replacement
    tensor.__class__, former.__class__ = former.__class__, tensor.__class__
    tensor.__dict__, former.__dict__ = former.__dict__, tensor.__dict__
    for name, table in hooks.items():
        setattr(tensor, name, table)
    if was_held and former.is_leaf and former.requires_grad:
        former.grad = None
        for name in hooks:  # they run once, when the gradient reaches the heir
            setattr(former, name, OrderedDict())
        setattr(former, internals.HOOK_TABLES[1], None)
        former.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
            functools.partial(_pass_gradient_on, weakref.ref(tensor))
        )
    return True
