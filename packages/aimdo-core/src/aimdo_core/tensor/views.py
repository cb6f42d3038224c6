"""Views of an offloaded tensor, which need none of its values.

Working one out on the meta device is slow, and a model takes the same ones in every pass.
"""

from typing import Any

import torch

from aimdo_core.torch_compat.arguments import map_tensors
from aimdo_core.torch_compat.plain_tensors import geometry_of

from .geometry import geometry_token, remembered_view
from .offloaded import OffloadedTensor, wrap

_CONSTANTS = {int, bool, type(None), torch.dtype, tuple}


def view_of(func: Any, tensor: OffloadedTensor, rest: Any, kwargs: dict[str, Any]) -> Any:
    weight = tensor._weight
    given = [tuple(each) if type(each) is list else each for each in rest]
    is_constant = not kwargs and _CONSTANTS.issuperset(map(type, given))
    answer = remembered_view(geometry_token(tensor), func, *given) if is_constant else []
    views, token = answer or (func(geometry_of(tensor, weight.size), *rest, **kwargs), None)
    if type(views) is torch.Tensor:
        result = wrap(weight, views)
        token = result._geometry = token or geometry_token(result)
    else:
        result = map_tensors(lambda view: wrap(weight, view), views)
    answer[:] = views, token
    return result
