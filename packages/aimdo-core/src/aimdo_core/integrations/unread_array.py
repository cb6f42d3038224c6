"""A numpy array that is derived from a file, row by row. Its rows can be moved without reading it.

Anything else that is done to it is done to its values. Importing this needs numpy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from aimdo_core.memory.file import Run
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.parts import extent_over, merged_runs


def _values_of(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(_values_of, value))
    return value.values if isinstance(value, UnreadArray) else value


class UnreadArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(
        self, whole: Derived, run: Run, rows: Any, width: int, read: Callable[[], Any]
    ) -> None:
        """Of float32. `rows` has the number in `run` of each row, and `read` gives them all."""
        self._whole, self._run, self._rows, self._read = whole, run, rows, read
        self.shape, self.dtype = (*rows.shape, width), np.dtype(np.float32)
        self.ndim = len(self.shape)

    @cached_property
    def values(self) -> Any:
        return self._read().reshape(-1, self.shape[-1])[self._rows]

    def source(self) -> Derived | None:
        """None once it has been read, since it may have been written to as well."""
        if "values" in vars(self):
            return None
        (file, offset, size), rows = self._run, self._rows.ravel()
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        spans = zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True)
        step = size // len(rows)
        runs = merged_runs(Run(file, offset + row * step, count * step) for row, count in spans)
        return self._whole.of(extent_over("a weight", runs))

    def _with(self, rows: Any) -> UnreadArray:
        return UnreadArray(self._whole, self._run, rows, self.shape[-1], self._read)

    def reshape(self, *shape: Any) -> Any:
        sizes = shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape
        if "values" in vars(self) or sizes[-1] != self.shape[-1]:
            return self.values.reshape(*shape)
        return self._with(self._rows.reshape(sizes[:-1]))

    def swapaxes(self, first: int, second: int) -> Any:
        if "values" in vars(self) or not all(0 <= each < self.ndim - 1 for each in (first, second)):
            return self.values.swapaxes(first, second)
        return self._with(self._rows.swapaxes(first, second))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is np.copy and len(args) == 1 and not kwargs and "values" not in vars(self):
            return self._with(self._rows)
        return func(*_values_of(args), **{name: _values_of(each) for name, each in kwargs.items()})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.values, dtype) if copy else np.asarray(self.values, dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.values, name)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.values[index] = value

    def __len__(self) -> int:
        return int(self.shape[0])
