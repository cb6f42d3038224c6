"""Compiled code that indexes a stack of experts, which a generated kernel would hide from us.

Such a kernel reads a routed stack in RAM. But where the slices only go to a batched product, which
needs them in memory anyway, an operator that dispatch sees can take its place and change no bits.
"""

import operator
from typing import Any

import torch

from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.tensor.operators import Slicing
from aimdo_core.tensor.slices import route_for_compiled_code
from aimdo_core.tensor.special import SPECIAL_OPERATORS

# With these, the compiler may write a batched product itself, and fuse the indexing into it.
_OWN_PRODUCTS = ("coordinate_descent_tuning", "max_autotune", "max_autotune_gemm")


def _take(stack: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return stack[indices]


_operators: Any = torch.library.Library("aimdo", "FRAGMENT")  # type: ignore[no-untyped-call]
_operators.define("take(Tensor stack, Tensor indices) -> Tensor")
_operators.impl("take", _take, "CompositeExplicitAutograd")
torch.library.register_fake("aimdo::take", _take, lib=_operators)
SPECIAL_OPERATORS["aimdo::take"] = Slicing(0, (1, "indices"))


def _is_item_of(stack: Any, user: Any) -> bool:
    if user.target is not operator.getitem or user.args[0] is not stack:
        return False
    indices = getattr(user.args[1], "meta", {}).get("example_value")
    if not isinstance(indices, torch.Tensor):
        return False
    return indices.dim() > 0 and indices.dtype in (torch.int32, torch.int64)


def _is_selection_from(stack: Any, user: Any) -> bool:
    return user.target in ("index_select", torch.index_select) and user.args[:2] == (stack, 0)


def expose_gathers(graph: Any, stacks: dict[Any, OffloadedTensor], config: dict[str, Any]) -> None:
    """`stacks` has the offloaded input for each of some placeholders."""
    gathers = []
    for node, stack in stacks.items():
        items = [user for user in node.users if _is_item_of(node, user)]
        selections = [user for user in node.users if _is_selection_from(node, user)]
        if not (len(items + selections) == len(node.users) > 0 and route_for_compiled_code(stack)):
            continue
        if stack.is_contiguous() and not (stack.requires_grad and torch.is_grad_enabled()):
            gathers += [item for item in items if all(u.target is torch.bmm for u in item.users)]
    if gathers and not any(map(config.get, _OWN_PRODUCTS)):
        for gather in gathers:
            gather.target = torch.ops.aimdo.take.default
        graph.recompile()
