"""Operators that choose another algorithm when they meet any tensor subclass.

They choose above `__torch_dispatch__`. So offloaded tensors carry a dispatch key of their own,
above autograd, at which these few operators get ordinary copies and all others fall through.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.sizes import round_down
from aimdo_core.engine.layout import ALIGNMENT
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import span_of

_aten = torch.ops.aten
# The products choose in their backward pass. tests/tensor/test_every_operator.py looks for others.
OPERATORS = (
    _aten.linalg_svdvals.default,
    _aten.linalg_eigvals.default,
    _aten.linalg_eigvalsh.default,
    _aten.prod.default,
    _aten.prod.dim_int,
    _aten.cumprod.default,
)

# Nothing else in a release of torch uses it.
_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_KEY = internals.parse_dispatch_key(_KEY_NAME)
OWN_KEY = internals.DispatchKeySet(_KEY)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and alignment."""
    if not internals.dispatch_keys_of(tensor).has(_KEY):
        return tensor
    (begin, end), size = span_of(tensor), tensor.element_size()
    origin = round_down(begin, ALIGNMENT)
    flat = tensor.as_strided([(end - origin) // size], [1], origin // size).clone()
    return flat.as_strided(tensor.shape, tensor.stride(), (begin - origin) // size)


@never_compiled
def _on_copies(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator(*map_tensors(_ordinary, args), **map_tensors(_ordinary, kwargs))


_fallbacks: Any = torch.library.Library("_", "IMPL")  # type: ignore[no-untyped-call]
_fallbacks.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
_kernels: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def serve_at_own_key(operator: Any, kernel: Callable[..., Any], with_keys: bool = False) -> None:
    _kernels.impl(operator, kernel, _KEY_NAME, with_keyset=with_keys)


def below_own_key(operator: Any, keys: Any, *args: Any) -> Any:
    """Lets it go on as if it had fallen through."""
    return operator.redispatch(keys - OWN_KEY, *args)


def past_own_key(operator: Any, *args: Any) -> Any:
    with internals.excluding_dispatch_key(_KEY, True), internals.without_python_dispatch():
        return operator(*args)


for _operator in OPERATORS:
    serve_at_own_key(_operator, functools.partial(_on_copies, _operator))
