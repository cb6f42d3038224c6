"""The tensors among an operator's arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Kind = TypeVar("Kind", bound=torch.Tensor)


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Operators nest tensors only in lists, and torch's general pytree walk is much slower."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    if type(value) is dict and value:
        return {name: map_tensors(change, item) for name, item in value.items()}
    return value


def tensors_in(value: Any, kind: type[Kind]) -> list[Kind]:
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, value)
    return [tensor for tensor in tensors if isinstance(tensor, kind)]
