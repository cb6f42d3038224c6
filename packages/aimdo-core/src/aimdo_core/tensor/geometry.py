"""Remembers what is slow to work out for a tensor's geometry, and is asked for in every pass."""

import functools
from typing import Any

# Enough for the views of a large model, or for the places in a ring that its layers come to.
REMEMBERED = 4096


@functools.lru_cache(REMEMBERED)
def _token(*layout: object) -> object:
    return object()


def geometry_token(tensor: Any) -> object:
    """Quick to hash. Offloaded tensors that have the same one differ only in their bytes."""
    token = tensor._geometry
    if token is None:
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
        signs = (tensor.is_conj(), tensor.is_neg())
        token = tensor._geometry = _token(*layout, *signs, tensor.device, tensor._weight.size)
    return token


@functools.lru_cache(REMEMBERED)
def remembered_view(token: object, *question: object) -> list[Any]:
    """A place for the answer."""
    return []


@functools.lru_cache(REMEMBERED)
def remembered_plain(token: object, address: int, requires_grad: bool) -> list[Any]:
    """A place for a plain tensor there, which serves any weight that is leased at that address."""
    return []
