"""An operator's arguments: the tensors among them, and the memory that stands for those."""

from collections.abc import Callable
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


def argument_at(place: Place, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[place[0]] if place[0] < len(args) else kwargs.get(place[1])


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
