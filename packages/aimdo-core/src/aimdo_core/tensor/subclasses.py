"""Proxies for tensors whose class holds its own bytes, as GGUF's and bitsandbytes' do.

A proxy's class derives from the user's and from ours, and has the user's name. So it has their
methods and attributes, and only what concerns its memory is ours.
"""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.patching import Patch, install
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled

from .identity import OUR_ATTRIBUTES, holds_own_bytes, users_attributes, wrap_like
from .offloaded import OffloadedTensor, Untraceable, wrap


class _Thread(threading.local):
    # torch makes a subclass's tensor from an alias, which must come with that class already.
    making: type[torch.Tensor] | None = None


_thread = _Thread()


def _making(kind: type[torch.Tensor], make: Callable[[], torch.Tensor]) -> torch.Tensor:
    outer = _thread.making
    try:
        _thread.making = kind
        return make()
    finally:
        _thread.making = outer


def as_class_being_made(alias: OffloadedTensor) -> OffloadedTensor:
    return alias.as_proxy_for(_thread.making) if _thread.making else alias


class SubclassProxy(Untraceable):
    _proxied_class: type[torch.Tensor]
    # The same view with none of the user's class, which is what the rest of aimdo works with.
    _bare: OffloadedTensor
    # Its `__dict__`, which older compilers cannot trace under that name.
    _attributes = vars(torch.Tensor)["__dict__"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a parameter's replacement with `type(old)(values, **vars(old))`."""
        kwargs = {name: value for name, value in kwargs.items() if name not in OUR_ATTRIBUTES}
        made = cls._proxied_class.__new__(cls._proxied_class, *args, **kwargs)
        if not isinstance(made, cls):  # or Python does this next
            type(made).__init__(made, *args, **kwargs)
        return made

    def _take_data(self, value: torch.Tensor) -> None:
        with internals.without_subclass_functions():
            super()._take_data(value)

    def _point_at(self, view: OffloadedTensor) -> None:
        self._bare = view
        super()._point_at(view)

    def _exported(self) -> torch.Tensor:
        return self._bare._exported()

    def tolist(self) -> Any:
        return self._bare.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}: {self._bare!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = wrap_like(self, self._bare._to_save())
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return wrap_like(self, self._bare)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = memo[id(self)] = wrap_like(self, copy.deepcopy(self._bare, memo))
        vars(duplicate).update(copy.deepcopy(users_attributes(self), memo))
        return duplicate


def _new(new: Any, cls: type[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """A user's class calls itself by name, to wrap a view of one of its tensors."""
    if not any(isinstance(each, OffloadedTensor) for each in (*args, *kwargs.values())):
        return new(cls, *args, **kwargs)
    return _making(cls, lambda: new(cls, *args, **kwargs))


@functools.cache
def _proxy_class(kind: Any) -> type[SubclassProxy]:
    def torch_function(cls: type, func: Any, types: Any, *args: Any, **kwargs: Any) -> Any:
        """As the user's class, which is what its results should have."""
        types = tuple(getattr(each, "_proxied_class", each) for each in types)
        return kind.__torch_function__(func, types, *args, **kwargs)

    install([Patch(f"{kind.__module__}:{kind.__name__}.__new__", _new, owner=kind)])
    members = {"_proxied_class": kind, "__init__": kind.__init__, "__module__": kind.__module__}
    if kind.__torch_function__ is not internals.no_torch_function:
        members["__torch_function__"] = classmethod(torch_function)
    return type(kind)(kind.__name__, (SubclassProxy, kind), members)  # type: ignore[no-any-return]


def _make_subclass(
    stock: Any, cls: Any, data: Any, require_grad: bool = False, **options: Any
) -> Any:
    if not isinstance(data, OffloadedTensor):
        return stock(cls, data, require_grad, **options)
    with internals.without_subclass_functions():
        return torch.Tensor.detach(data).requires_grad_(require_grad)


def _allow_subclasses_of(view: OffloadedTensor) -> None:
    """torch 2.8 makes none from a tensor that has its own dispatch, as these classes ask it to."""
    try:
        getattr(torch.Tensor, internals.MAKE_SUBCLASS)(torch.Tensor, view)
    except RuntimeError:
        install([Patch(f"torch:Tensor.{internals.MAKE_SUBCLASS}", _make_subclass)])


def _as_proxy_for(view: OffloadedTensor, kind: type[torch.Tensor]) -> OffloadedTensor:
    if not _proxy_class.cache_info().currsize:
        _allow_subclasses_of(view)
    proxy: Any = wrap(view._weight, view)
    proxy.__class__, proxy._bare = _proxy_class(kind), view
    # A compiled block serves another only if their proxies have the same attributes.
    vars(proxy).update({"_plain": OffloadedTensor._plain, internals.STATIC_MARK: "unguarded"})
    return proxy  # type: ignore[no-any-return]


@never_compiled
def _as_subclass(tensor: OffloadedTensor, kind: type[torch.Tensor]) -> torch.Tensor:
    if not holds_own_bytes(kind):
        return torch.Tensor.as_subclass(tensor, kind)
    with internals.without_subclass_functions():
        return _making(kind, lambda: torch.ops.aten.alias.default(tensor))


OffloadedTensor.as_proxy_for = _as_proxy_for  # type: ignore[method-assign,assignment]
OffloadedTensor.as_subclass = _as_subclass  # type: ignore[method-assign,assignment]
