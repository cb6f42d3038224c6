"""Shows us what autograd saves during a model's call, unless the program has hooks of its own.

They come off for whatever they would change, and go back on at the next use of a weight.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from aimdo_core.base import patching
from aimdo_core.base.patching import Patch
from aimdo_core.spilling import interception
from aimdo_core.tensor import dispatch
from aimdo_core.tensor.identity import users_attributes
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import tensors_in
from aimdo_core.torch_compat.compile_guards import never_compiled

from . import remaking

# A dequantiser has fewer than this between two that work on its weight.
MOST_OTHER_OPERATORS = 16


class Saver(Protocol):
    def pack(self, tensor: Tensor) -> object: ...
    def unpack(self, packed: Any) -> Tensor: ...
    def note_cached(self, cast: Tensor) -> None: ...


class _Thread(threading.local):
    saver: Saver | None = None
    owner: object = None  # whose call has put them on
    operators_left = 0


_thread = _Thread()


def _put_on() -> None:
    saver = _thread.saver
    is_free = internals.saving_hooks_are_allowed() and not internals.top_saving_hooks(True)
    if saver and is_free and torch.is_grad_enabled():
        internals.push_saving_hooks(saver.pack, saver.unpack)


def are_on() -> bool:
    top = internals.top_saving_hooks(True)
    return bool(top and _thread.saver and top[0] == _thread.saver.pack)


def _take_off() -> None:
    if are_on():
        internals.pop_saving_hooks()


def _is_trained(args: Any) -> bool:
    return any(each.requires_grad for each in tensors_in(args, Tensor))


def _after_weights_operator(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    _put_on()
    if not (_thread.saver and torch.is_grad_enabled()) or internals.transform_is_on():
        return
    if operator is internals.TO_COPY and _is_trained(args) and type(result) is Tensor:
        _thread.saver.note_cached(result)
    # More may follow if its bytes are codes, or only a part of the weight.
    if are_on() and remaking.note(operator, args, kwargs, result) and not _is_trained(args):
        _thread.operators_left = MOST_OTHER_OPERATORS
        interception.observe(_after_operator)


def _after_operator(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if not operator.is_view:
        _thread.operators_left -= 1
    if remaking.note(operator, args, kwargs, result):
        _thread.operators_left = MOST_OTHER_OPERATORS
    elif not _thread.operators_left or remaking.ends_making(operator, args):
        interception.observe(None)


def begin(saver: Saver, owner: object) -> None:
    """Unless a call that this thread is in already has."""
    if _thread.owner is None:
        patching.install(_PATCHES)
        _thread.owner = owner
        _thread.saver, dispatch.this_thread.observer = saver, _after_weights_operator
        _put_on()


def end(owner: object) -> None:
    """May be repeated."""
    if _thread.owner is owner:
        _take_off()
        interception.observe(None)
        remaking.forget()
        _thread.saver = dispatch.this_thread.observer = _thread.owner = None


@never_compiled
def _forbid_hooks(stock: Callable[..., None], /, *args: Any) -> None:
    """torch.func does, and raises if there are any."""
    _take_off()
    stock(*args)


def _is_more_than_its_values(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    has_gradient = tensor.is_leaf and tensor.requires_grad
    return has_gradient or type(tensor) is not Tensor or bool(users_attributes(tensor))


@never_compiled
def _save_for_backward(stock: Callable[..., None], context: Any, /, *tensors: Any) -> None:
    """Through hooks it would get a tensor back without its class, attributes and `grad`."""
    is_compiled = type(context).__name__ == internals.COMPILED_BACKWARD
    if _thread.saver and not is_compiled and any(map(_is_more_than_its_values, tensors)):
        _take_off()
    stock(context, *tensors)


_PATCHES = (
    Patch(internals.FORBID_SAVING_HOOKS, _forbid_hooks),
    Patch("torch.autograd.function:FunctionCtx.save_for_backward", _save_for_backward),
)
