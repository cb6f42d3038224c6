"""A tensor that takes no memory, because its values are made again whenever they are read.

It keeps them from when they may be written to.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import bytes_of, geometry_of, view_like

from .offloaded import blank
from .traits import traits_of


class Recipe:
    """It stands for a storage."""

    def __init__(
        self, size: int, device: torch.device, make: Callable[[int, int], torch.Tensor]
    ) -> None:
        """`make` gives those of its bytes, on any device, and always the same."""
        self.size, self.device, self._make = size, device, make
        self.kept: torch.Tensor | None = None
        self.readers = weakref.WeakSet[Recipe]()  # that are made from this one

    def read(self, begin: int, end: int) -> torch.Tensor:
        return self._make(begin, end) if self.kept is None else self.kept[begin:end]

    def on_device(self) -> torch.Tensor:
        if self.kept is not None:
            return self.kept
        with internals.inference_mode(False):
            return self.read(0, self.size).to(self.device, copy=True)

    def keep(self) -> None:
        for reader in list(self.readers):
            reader.keep()
        self.kept = self.on_device()


def bytes_like(template: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Of a new result, laid out as the template is."""
    with internals.inference_mode(False):
        if values.stride() != template.stride() or values.storage_offset():
            values = values.new_empty_strided(template.shape, template.stride()).copy_(values)
        return bytes_of(values.untyped_storage())


class Deferred(torch.Tensor):
    _recipe: Recipe

    __torch_function__ = internals.no_torch_function

    @classmethod
    def of(cls, recipe: Recipe, template: torch.Tensor) -> Deferred:
        tensor: Deferred = blank(cls, template, recipe.device)
        tensor._recipe = recipe
        internals.forbid_writable_pointers(tensor)
        return tensor

    def geometry(self) -> torch.Tensor:
        return geometry_of(self, self._recipe.size)

    def plain(self) -> torch.Tensor:
        return view_like(self, self._recipe.on_device())

    def kept(self) -> torch.Tensor:
        self._recipe.keep()
        return self.plain()

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls._run(func, args, kwargs or {})

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(func)
        if traits.needs_decomposing:
            return func.decompose(*args, **kwargs)
        is_view = traits.view or func.overloadpacket.__name__ == internals.HIDDEN_VIEW
        if is_view and isinstance(first := args[0], Deferred):
            views = func(first.geometry(), *args[1:], **kwargs)
            return map_tensors(partial(cls.of, first._recipe), views)
        for tensor in tensors_in(traits.written_arguments(args, kwargs), Deferred):
            tensor._recipe.keep()
        result = func(*map_tensors(_plain, args), **map_tensors(_plain, kwargs))
        if traits.reshapes_in_place and isinstance(first := args[0], Deferred):
            first.data = result
            return first
        return result

    @property
    def data(self) -> torch.Tensor:
        data: torch.Tensor = internals.data_property.__get__(self)
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        plain = value.kept() if isinstance(value, Deferred) else value.detach()
        with internals.inference_mode(False):
            whole = bytes_of(plain.untyped_storage())
        recipe = Recipe(len(whole), plain.device, lambda begin, end: whole[begin:end])
        recipe.kept = whole
        internals.data_property.__set__(self, self.of(recipe, plain))
        self._recipe = recipe

    def data_ptr(self) -> int:
        return self.kept().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.kept().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.kept().numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kept().__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = self.plain()
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if self._recipe.kept is not None:
            return self.plain().clone()
        return self.of(copy.copy(self._recipe), self)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.plain() if isinstance(tensor, Deferred) else tensor
