"""Views of an offloaded tensor, which need none of its values.

Working one out on the meta device is slow, and a model takes the same ones in every pass.
"""

from functools import partial
from typing import Any

import torch

from aimdo_core.torch_compat.arguments import map_tensors
from aimdo_core.torch_compat.plain_tensors import geometry_of

from .geometry import Geometry, remembered_view, shared_geometry
from .offloaded import OffloadedTensor, wrap, wrap_as

_CONSTANTS = {int, bool, type(None), torch.dtype, tuple}


def view_of(func: Any, tensor: OffloadedTensor, rest: Any, kwargs: dict[str, Any]) -> Any:
    weight = tensor._weight
    given = rest and [tuple(each) if type(each) is list else each for each in rest]
    is_constant = not kwargs and (not given or _CONSTANTS.issuperset(map(type, given)))
    answer = remembered_view(shared_geometry(tensor), func, *given) if is_constant else []
    if answer and type(answer[0]) is Geometry:
        return wrap_as(weight, answer[0])
    views = answer[0] if answer else func(geometry_of(tensor, weight.size), *rest, **kwargs)
    result = map_tensors(partial(wrap, weight), views)
    answer[:] = [shared_geometry(result) if type(views) is torch.Tensor else views]
    return result
