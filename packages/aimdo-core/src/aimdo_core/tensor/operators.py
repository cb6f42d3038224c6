"""An operator's arguments: their places, and the memory that stands for weights."""

from typing import Any, NamedTuple

import torch

from aimdo_core.engine.lease import Lease
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import storage_at
from aimdo_core.weights.weight import Weight

Place = tuple[int, str]  # an argument's position and name


class Window(NamedTuple):
    """Device memory that holds a weight's bytes, from `origin` on."""

    storage: torch.UntypedStorage
    origin: int = 0


def window_on(weight: Weight, lease: Lease | None) -> Window:
    if not lease:
        return Window(weight.temporary_copy())
    return Window(storage_at(lease.address, weight.size, weight.model.device.torch_device))


class Slicing(NamedTuple):
    """How an operator chooses slices from a stack."""

    stack: int  # the position of that argument
    chooser: Place | None = None  # none for a view
    grouped: bool = False  # the chooser ends a group of vectors for each slice


def argument_at(place: Place, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[place[0]] if place[0] < len(args) else kwargs.get(place[1])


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
