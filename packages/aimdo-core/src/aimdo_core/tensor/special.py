"""The operators that need not lease their weight whole. composites.py has those that are met
above dispatch."""

from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.torch_compat.plain_tensors import geometry_of, span_of, view_like

from . import embedding
from .offloaded import is_dense
from .operators import Slicing

# Given an operator whose first argument is offloaded, it serves it or returns NotImplemented.
Handler = Callable[[Any, Any, dict[str, Any]], Any]


def like(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device") or args[0].device
    return func(geometry_of(args[0], args[0]._weight.size), **kwargs | {"device": device})


def _copy_to_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    to_host = kwargs.get("device") == torch.device("cpu") != tensor.device
    if not to_host or kwargs.get("dtype") not in (None, tensor.dtype):
        return NotImplemented
    return func(tensor._weight.host_view(tensor), **kwargs)


def _copy_on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, values, *_ = args
    if not is_dense(values) or values.dtype != tensor.dtype:
        return NotImplemented
    tensor._weight.write(lambda host: view_like(tensor, host).copy_(values), span_of(tensor))
    return tensor


# By name. Integrations add their own.
SPECIAL_OPERATORS: dict[str, Handler | Slicing] = {
    "aten::record_stream": lambda func, args, kwargs: None,
    "aten::empty_like": like,
    "aten::zeros_like": like,
    "aten::ones_like": like,
    "aten::_to_copy": _copy_to_host,
    "aten::copy_": _copy_on_host,
    "aten::embedding": embedding.look_up,
    "aten::select.int": Slicing(0),
    "aten::unbind.int": Slicing(0),
    "aten::index.Tensor": Slicing(0, (1, "indices")),
    "aten::index_select": Slicing(0, (2, "index")),
    "aten::_grouped_mm": Slicing(1, (2, "offs"), grouped=True),
    "aten::_scaled_grouped_mm": Slicing(1, (4, "offs"), grouped=True),
}
