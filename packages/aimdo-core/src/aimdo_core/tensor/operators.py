"""What an operator does to its arguments, as far as its schema tells."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from aimdo_core.torch_compat import internals

Kind = TypeVar("Kind", bound=torch.Tensor)
Place = tuple[int, str]  # an argument's position and name


class Window(NamedTuple):
    """Device memory that holds a weight's bytes, from `origin` on."""

    storage: torch.UntypedStorage
    origin: int = 0


class Slicing(NamedTuple):
    """How an operator chooses slices from a stack."""

    stack: int  # the position of that argument
    chooser: Place | None = None  # none for a view
    grouped: bool = False  # the chooser ends a group of vectors for each slice


# By the name of the operator. Libraries add their own.
SLICINGS = {
    "aten::select.int": Slicing(0),
    "aten::unbind.int": Slicing(0),
    "aten::index.Tensor": Slicing(0, (1, "indices")),
    "aten::index_select": Slicing(0, (2, "index")),
    "aten::_grouped_mm": Slicing(1, (2, "offs"), grouped=True),
    "aten::_scaled_grouped_mm": Slicing(1, (4, "offs"), grouped=True),
}


# Their operators write to no more than their schemas say, and keep nothing.
TRUSTED_NAMESPACES = {
    *("aten", "inductor", "mkl", "mkldnn", "onednn", "prim", "prims", "quantized"),
    *("aimdo", "bitsandbytes", "comfy_kitchen", "quanto", "torchao", "transformers"),
}


@dataclass(frozen=True)
class Traits:
    composite: bool
    view: bool
    # Under inference_mode it arrives whole, and `to` or `reshape` may or may not be a view.
    needs_decomposing: bool
    reshapes_in_place: bool
    # It may go on using its tensors after it has returned, and declares no writes.
    communicates: bool
    # It does the same to each place of its lists, as optimisers' kernels do.
    multi_tensor: bool
    written: tuple[Place, ...]
    # It is torch's own, and only reads its tensors, none of which comes in a list.
    just_reads: bool
    # Nothing vouches for its schema, so it may write to any tensor, or keep it.
    untrusted: bool
    # If there is one, the flag without which it writes nothing that it does not declare.
    training_flag: Place | None
    slicing: Slicing | None

    def written_arguments(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        flag = self.training_flag
        if flag and argument_at(flag, args, kwargs) is False:
            return []
        return [argument_at(place, args, kwargs) for place in self.written]


def argument_at(place: Place, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[place[0]] if place[0] < len(args) else kwargs.get(place[1])


def _may_write_undeclared(func: Any, schema: Any, argument: Any) -> bool:
    if "Tensor" not in str(argument.type):
        return False
    if func.namespace == "aten":  # where only the norms' running statistics go undeclared
        return bool(argument.name.startswith("running_") and "backward" not in schema.name)
    # Extensions often declare nothing. One that returns nothing, or is named so, writes something.
    return not schema.is_mutable and (schema.name.endswith("_") or not schema.returns)


@functools.cache
def traits_of(func: Any) -> Traits:
    schema = internals.schema_of(func)
    places = {(at, each.name): each for at, each in enumerate(schema.arguments)}
    declared = [at for at, each in places.items() if each.alias_info and each.alias_info.is_write]
    unsure = [at for at, each in places.items() if _may_write_undeclared(func, schema, each)]
    flags = [at for at in places if at[1] == "training"]
    # Older versions write its running statistics even when they are not training.
    has_hidden_write = func is torch.ops.aten.instance_norm.default
    composite = internals.can_decompose(func) and func.namespace != "prim"
    written = tuple(dict.fromkeys([*declared, *unsure]))
    takes_lists = any(
        "List[" in (kind := str(a.type)) and "Tensor" in kind for a in places.values()
    )
    is_special = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace != "aten"
    return Traits(
        composite=composite,
        view=func.is_view,
        needs_decomposing=composite and bool(func.is_view or declared or has_hidden_write),
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        communicates="c10d" in func.namespace or func.namespace == "symm_mem",
        multi_tensor=func.__name__.startswith(internals.MULTI_TENSOR_PREFIXES)
        and len(schema.returns) <= 1,
        written=written,
        just_reads=not (written or takes_lists or is_special),
        untrusted=func.namespace not in TRUSTED_NAMESPACES
        and torch.Tag.pt2_compliant_tag not in func.tags,
        training_flag=flags[0] if flags and func.namespace == "aten" and not declared else None,
        slicing=SLICINGS.get(func.name()),
    )


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Operators nest tensors only in lists, and torch's general pytree walk is much slower."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    if type(value) is dict and value:
        return {name: map_tensors(change, item) for name, item in value.items()}
    return value


def one_place_at_a_time(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a multi-tensor operator with the same kernel, but not on all of a model at once."""
    names = [argument.name for argument in internals.schema_of(func).arguments]

    def at(place: int, name: str, value: Any) -> Any:
        return value[place : place + 1] if isinstance(value, list) or name == "scalars" else value

    results = [
        func(
            *(at(place, name, value) for name, value in zip(names, args, strict=False)),
            **{name: at(place, name, value) for name, value in kwargs.items()},
        )
        for place in range(len(args[0]))
    ]
    return None if results[0] is None else [tensor for (tensor,) in results]


def tensors_in(value: Any, kind: type[Kind]) -> list[Kind]:
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, value)
    return [tensor for tensor in tensors if isinstance(tensor, kind)]
