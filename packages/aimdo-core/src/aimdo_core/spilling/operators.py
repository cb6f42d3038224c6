"""How an operator reads its operands, which decides what it costs to leave one in RAM."""

from collections.abc import Hashable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import has_strides


class Reading(Enum):
    NOT_AT_ALL = auto()  # a view
    ONCE = auto()  # so RAM costs it no more than a copy would
    SEVERAL_TIMES = auto()  # as a norm does
    OFTEN = auto()  # a product or attention, which would be 30 to 100 times slower
    UNKNOWN = auto()  # not one of torch's own. It may also write to them, or keep them


class Kind(NamedTuple):
    name: str
    reading: Reading
    writes: bool = False  # in place, or to `out`
    allocated_bytes: int = 0  # if that is known beforehand
    read_count: int | None = None  # of its tensors; the rest are never copied
    makes_rows: bool = False  # its result is contiguous, whatever its operands are


# What compilers do with no operator.
VIEW = Kind("view", Reading.NOT_AT_ALL)


def kernel_named(name: str) -> Kind:
    return Kind(name, Reading.UNKNOWN, writes=True)


def allocation_of(size: int) -> Kind:
    return Kind("allocation", Reading.SEVERAL_TIMES, allocated_bytes=size)


# Their schemas say that they return views, which they do only if they can.
_MAY_COPY = {"contiguous", "flatten", "reshape", "reshape_as", "ravel", "to"}
_ONCE = {
    *_MAY_COPY,
    *(
        internals.HIDDEN_COPY,
        "type_as",
        "clone",
        "cat",
        "concat",
        "concatenate",
        "stack",
        "dropout",
    ),
    *("index", "index_select", "gather", "embedding", "sum", "mean", "equal", "pad"),
}
_NOT_AT_ALL = {internals.HIDDEN_VIEW, "is_set_to", "is_same_size", "is_pinned"}
_OFTEN = ("attention", "conv", "linear", "matmul", "mm", "einsum")


@cache
def kind_of(operator: Any) -> Kind:
    schema = internals.schema_of(operator)
    name = schema.name.partition("::")[2]
    if operator.namespace != "aten":
        reading = Reading.UNKNOWN
    elif torch.Tag.pointwise in operator.tags or name in _ONCE:
        reading = Reading.ONCE
    elif operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NOT_AT_ALL:
        reading = Reading.NOT_AT_ALL
    else:
        is_product = any(word in name for word in _OFTEN)
        reading = Reading.OFTEN if is_product else Reading.SEVERAL_TIMES
    if name.rpartition("_")[2] == "like" or name.startswith("new_"):
        return Kind(str(operator), Reading.ONCE, schema.is_mutable, read_count=0)
    # Norms write to their running statistics, though their schemas do not say so.
    has_statistics = any(each.name.startswith("running_") for each in schema.arguments)
    is_norm = has_statistics and "backward" not in name
    read_count = 1 if is_norm or name in ("type_as", "to", "reshape_as") else None
    makes_rows = name in _MAY_COPY - {"to"}
    return Kind(str(operator), reading, schema.is_mutable, 0, read_count, makes_rows)


def _long_dims(tensor: torch.Tensor) -> list[int]:
    return [dim for dim in range(-tensor.dim(), 0) if tensor.shape[dim] > 1 and tensor.stride(dim)]


def reads_across(kind: Kind, operand: torch.Tensor, largest: torch.Tensor) -> bool:
    """As a transposition does, which in RAM takes 50 times as long as a copy."""
    leader = operand if kind.makes_rows else largest
    if not has_strides(leader):
        return False
    followed = min(_long_dims(leader), key=abs if kind.makes_rows else leader.stride, default=0)
    dims = _long_dims(operand)
    return followed in dims and followed != min(dims, key=operand.stride)


def step_name(kind: Kind, tensors: list[torch.Tensor]) -> Hashable:
    """A block's products follow the same operators, and only their weights tell them apart."""
    has_weight = kind.reading is Reading.OFTEN and len(tensors) > 1 and not tensors[1].is_nested
    return (kind.name, *tensors[1].shape[:1]) if has_weight else kind.name


def work_of(kind: Kind, tensors: list[torch.Tensor]) -> float:
    """Only good for telling which of two operators takes longer."""
    if kind.reading is not Reading.OFTEN or len(tensors) < 2 or not tensors[0].numel():
        return 0
    if any(each.is_nested for each in tensors):
        return 0
    first, second = tensors[:2]
    if "attention" in kind.name and second.dim() > 1:
        return 2 * first.numel() * second.shape[-2]
    return first.numel() * second.numel() / (first.shape or (1,))[-1]
