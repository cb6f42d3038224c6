"""Stand-ins for tensors whose class holds its own bytes, as GGUF's and bitsandbytes' do.

A stand-in's class derives from the user's and from ours, and has the user's name. So it has their
methods and attributes, and only what concerns its memory is ours.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled

from .identity import OUR_ATTRIBUTES, dressed_like, holds_own_bytes, users_attributes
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


def dress_alias(alias: OffloadedTensor) -> OffloadedTensor:
    return alias.as_stand_in_for(_thread.making) if _thread.making else alias


class StandIn(Untraceable):
    _stands_for: type[torch.Tensor]
    # The same view with none of the user's class, which is what the rest of aimdo works with.
    _bare: OffloadedTensor
    # Its `__dict__`, which older compilers cannot trace under that name.
    _attributes = vars(torch.Tensor)["__dict__"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make a parameter's successor with `type(old)(values, **vars(old))`."""
        kwargs = {name: value for name, value in kwargs.items() if name not in OUR_ATTRIBUTES}
        made = cls._stands_for.__new__(cls._stands_for, *args, **kwargs)
        if not isinstance(made, cls):  # or Python does this next
            type(made).__init__(made, *args, **kwargs)
        return made

    def _take_data(self, value: torch.Tensor) -> None:
        with internals.without_subclass_functions():
            super()._take_data(value)

    def _point_at(self, view: OffloadedTensor) -> None:
        self._bare = view
        super()._point_at(view)

    def _lent(self) -> torch.Tensor:
        return self._bare._lent()

    def tolist(self) -> Any:
        return self._bare.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}: {self._bare!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = dressed_like(self, self._bare._to_save())
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return dressed_like(self, self._bare)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = dressed_like(self, copy.deepcopy(self._bare, memo))
        vars(twin).update(copy.deepcopy(users_attributes(self), memo))
        return twin


def _accept_stand_ins(kind: type[torch.Tensor]) -> None:
    """Its own methods call it by name, to wrap a view of themselves."""
    new = kind.__new__

    @functools.wraps(new)
    def __new__(cls: type[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, OffloadedTensor) for each in (*args, *kwargs.values())):
            return new(cls, *args, **kwargs)
        return _making(cls, lambda: new(cls, *args, **kwargs))

    kind.__new__ = staticmethod(__new__)  # type: ignore[method-assign,assignment]


@functools.cache
def _stand_in_class(kind: Any) -> type[StandIn]:
    def torch_function(cls: type, func: Any, types: Any, *args: Any, **kwargs: Any) -> Any:
        """As the user's class, which is what its results should have."""
        types = tuple(getattr(each, "_stands_for", each) for each in types)
        return kind.__torch_function__(func, types, *args, **kwargs)

    _accept_stand_ins(kind)
    members = {"_stands_for": kind, "__init__": kind.__init__, "__module__": kind.__module__}
    if kind.__torch_function__ is not internals.no_torch_function:
        members["__torch_function__"] = classmethod(torch_function)
    return type(kind)(kind.__name__, (StandIn, kind), members)  # type: ignore[no-any-return]


@functools.wraps(internals.make_subclass)
def _make_subclass(cls: Any, data: Any, require_grad: bool = False, **options: Any) -> Any:
    if not isinstance(data, OffloadedTensor):
        return internals.make_subclass(cls, data, require_grad, **options)
    with internals.without_subclass_functions():
        return torch.Tensor.detach(data).requires_grad_(require_grad)


def _allow_subclasses_of(view: OffloadedTensor) -> None:
    """torch 2.8 makes none from a tensor that has its own dispatch, as these classes ask it to."""
    try:
        getattr(torch.Tensor, internals.MAKE_SUBCLASS)(torch.Tensor, view)
    except RuntimeError:
        setattr(torch.Tensor, internals.MAKE_SUBCLASS, staticmethod(_make_subclass))


def _as_stand_in_for(view: OffloadedTensor, kind: type[torch.Tensor]) -> OffloadedTensor:
    if not _stand_in_class.cache_info().currsize:
        _allow_subclasses_of(view)
    stand_in: Any = wrap(view._weight, view)
    stand_in.__class__, stand_in._bare = _stand_in_class(kind), view
    # A compiled block serves another only if their stand-ins have the same attributes.
    vars(stand_in).update({"_plain": OffloadedTensor._plain, internals.STATIC_MARK: "unguarded"})
    return stand_in  # type: ignore[no-any-return]


@never_compiled
def _as_subclass(tensor: OffloadedTensor, kind: type[torch.Tensor]) -> torch.Tensor:
    if not holds_own_bytes(kind):
        return torch.Tensor.as_subclass(tensor, kind)
    with internals.without_subclass_functions():
        return _making(kind, lambda: torch.ops.aten.alias.default(tensor))


OffloadedTensor.as_stand_in_for = _as_stand_in_for  # type: ignore[method-assign,assignment]
OffloadedTensor.as_subclass = _as_subclass  # type: ignore[method-assign,assignment]
