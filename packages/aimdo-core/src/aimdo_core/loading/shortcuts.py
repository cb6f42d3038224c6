"""A loader's casts of what is in a file, which are left to the device, and its uses of those.

Each gives NotImplemented if the operator has to run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.modules.unread_results import UnreadResults, is_unread_result
from aimdo_core.tensor.host_view import is_pending
from aimdo_core.tensor.identity import swap_tensor, wrap_like
from aimdo_core.tensor.offloaded import is_dense
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import other_holders

Shortcut = Callable[[UnreadResults, Any, Any, dict[str, Any]], Any]
JOINS = {torch.cat, torch.concat, torch.concatenate, torch.stack}


def argument(args: Any, kwargs: dict[str, Any], index: int, *names: str) -> Any:
    given = (*args[index : index + 1], *(kwargs[name] for name in names if name in kwargs))
    return given[0] if given else None


def _is_large(tensor: Any) -> bool:
    """Enough for a weight, in some type."""
    is_ours = isinstance(tensor, Tensor) and (is_pending(tensor) or is_dense(tensor))
    return is_ours and tensor.is_cpu and tensor.numel() * 4 >= MIN_WEIGHT_BYTES


def _or_run(result: Tensor | None) -> Any:
    return NotImplemented if result is None else result


def _convert(unread: UnreadResults, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It is tried on a small tensor, which tells what all the ways to call it mean."""
    if not (args and _is_large(tensor := args[0])):
        return NotImplemented
    small = torch.empty((2,) * min(tensor.dim(), 5), dtype=tensor.dtype, device="cpu")
    result = func(small, *args[1:], **kwargs)
    if (
        result is small
        or type(result) is not Tensor
        or not (result.is_cpu and result.is_contiguous())
    ):
        return NotImplemented
    is_copy = result.dtype == tensor.dtype
    if is_copy and not is_unread_result(tensor):
        return NotImplemented
    return _or_run(unread.cast(tensor, result.dtype))


def _join(unread: UnreadResults, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors, dim = (
        argument(args, kwargs, 0, "tensors"),
        argument(args, kwargs, 1, "dim", "axis") or 0,
    )
    if "out" in kwargs or not (tensors and all(map(is_unread_result, tensors))):
        return NotImplemented
    shapes = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in tensors]
    return _or_run(unread.joined(tensors, func(shapes, dim), dim))


def _take_place_of(tensor: Tensor, values: Tensor) -> bool:
    return swap_tensor(tensor, wrap_like(tensor, values.detach()))


def _copy_into(unread: UnreadResults, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As `load_state_dict` does, into memory that nothing else views."""
    target, values = args[0], argument(args, kwargs, 1, "other", "src")
    if not (_is_large(values) and is_dense(target) and target.is_cpu and target.is_contiguous()):
        return NotImplemented
    if target.shape != values.shape or not (
        target.dtype != values.dtype or is_unread_result(values)
    ):
        return NotImplemented
    if target.requires_grad and torch.is_grad_enabled():
        return NotImplemented
    storage = target.untyped_storage()
    if other_holders(storage) > 1 or storage.is_shared() or not storage.resizable():
        return NotImplemented
    cast = unread.cast(values, target.dtype)
    return target if cast is not None and _take_place_of(target, cast) else NotImplemented


def _is_assigned(args: Any) -> bool:
    """As by `Module.to`. torch would read it, to give the parameter its memory."""
    return (
        isinstance(args[0], torch.nn.Parameter) and is_dense(args[0]) and is_unread_result(args[1])
    )


def _may_assign(unread: UnreadResults, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _is_assigned(args) or NotImplemented


def _assign(unread: UnreadResults, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return None if _is_assigned(args) and _take_place_of(*args) else NotImplemented


_CONVERSIONS = (Tensor.to, Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.type, Tensor.type_as)
SHORTCUTS: dict[Any, Shortcut] = {
    **dict.fromkeys((*_CONVERSIONS, Tensor.clone, torch.clone), _convert),
    **dict.fromkeys(JOINS, _join),
    Tensor.copy_: _copy_into,
    internals.may_take_memory: _may_assign,
    internals.data_property.__set__: _assign,
}
