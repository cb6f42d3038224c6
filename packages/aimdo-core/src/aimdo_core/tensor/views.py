"""Views of an offloaded tensor, which need none of its values.

Working one out on the meta device is slow, and a model takes the same ones in every pass.
"""

import functools
from typing import Any

import torch

from aimdo_core.torch_compat.plain_tensors import geometry_of

from .offloaded import OffloadedTensor, wrap
from .operators import map_tensors

REMEMBERED_VIEWS = 4096
_CONSTANTS = {int, bool, type(None), torch.dtype}


@functools.lru_cache(REMEMBERED_VIEWS)
def _remembered(*question: object) -> list[Any]:
    """A place for the answer."""
    return []


def _geometry(func: Any, tensor: OffloadedTensor, rest: Any, kwargs: dict[str, Any]) -> Any:
    size = tensor._weight.size
    given = [tuple(each) if type(each) is list else each for each in rest]
    if kwargs or not all(type(each) is tuple or type(each) in _CONSTANTS for each in given):
        return func(geometry_of(tensor, size), *rest, **kwargs)
    layout = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, size)
    answer = _remembered(func, *layout, tensor.is_conj(), tensor.is_neg(), *given)
    if not answer:
        answer.append(func(geometry_of(tensor, size), *rest))
    return answer[0]


def view_of(func: Any, tensor: OffloadedTensor, rest: Any, kwargs: dict[str, Any]) -> Any:
    views, weight = _geometry(func, tensor, rest, kwargs), tensor._weight
    if type(views) is torch.Tensor:
        return wrap(weight, views)
    return map_tensors(lambda view: wrap(weight, view), views)
