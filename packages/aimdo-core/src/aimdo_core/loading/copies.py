"""Follows the bytes of files through a loader's copies, stacks and concatenations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aimdo_core.base.interrupts import then_always
from aimdo_core.memory.file import Run
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.modules.unread_results import UnreadResults
from aimdo_core.sources.origins import Origins
from aimdo_core.sources.parts import LEAST_RUN_BYTES, interleaved
from aimdo_core.tensor.host_view import HostView, is_pending
from aimdo_core.tensor.offloaded import is_movable
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import bare, span_of

from .shortcuts import JOINS, SHORTCUTS, argument

_COPIES = {Tensor.clone, torch.clone, Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.contiguous}
_WATCHED = JOINS | _COPIES | {Tensor.copy_}


def _is_flat(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and (is_pending(tensor) or is_movable(tensor))
        and not tensor.is_meta
        and tensor.is_contiguous()
    )


def _memory_of(tensor: Tensor) -> tuple[object, int]:
    """What holds its bytes, and how many that holds."""
    if isinstance(tensor, HostView):
        return tensor._weight, tensor._weight.size
    storage = bare(tensor).untyped_storage()
    return storage, storage.nbytes()


class CopyWatcher(TorchFunctionMode):
    """Every operator runs as it would have, unless its result can be left `unread`. `before_copy`
    may free what earlier ones made."""

    def __init__(
        self,
        origins: Origins,
        before_copy: Callable[[int], None] | None = None,
        unread: UnreadResults | None = None,
    ) -> None:
        super().__init__()
        self._origins, self._before_copy, self._unread = origins, before_copy, unread
        self._last_bytes = 0

    def watch(self, action: Callable[[], Any]) -> Any:
        def run() -> Any:
            internals.push_function_mode(self)
            return action()

        with_gradients = torch.is_grad_enabled()
        try:
            return then_always(run, self._leave)
        except KeyboardInterrupt:  # the end of the loader's `no_grad` passes through us too
            internals.set_grad_enabled(with_gradients)
            raise

    def _leave(self) -> None:
        """The loader may have left modes of its own, as `torch.set_default_device` does."""
        modes = internals.function_modes()
        if self in modes:
            above = modes[modes.index(self) + 1 :]
            for _ in range(len(above) + 1):
                internals.pop_function_mode()
            for mode in above:
                internals.push_function_mode(mode)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._unread and (shortcut := SHORTCUTS.get(func)):
            result = shortcut(self._unread, func, args, kwargs)
            if result is not NotImplemented:
                return result
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if self._last_bytes and self._before_copy:
            size, self._last_bytes = self._last_bytes, 0
            self._before_copy(size)
        result = func(*args, **kwargs)
        with internals.without_subclass_functions():
            if _is_flat(result) and result.nbytes >= MIN_WEIGHT_BYTES:
                self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        made, dim = result if isinstance(result, HostView) else bare(result), 0
        if func in JOINS:
            sources = argument(args, kwargs, 0, "tensors")
            dim = argument(args, kwargs, 1, "dim", "axis") or 0
        else:
            sources = [argument(args, kwargs, int(func is Tensor.copy_), "input", "other", "src")]
        (holder, size), plain = _memory_of(made), all(map(_is_flat, sources))
        if plain and _memory_of(sources[0])[0] is holder:
            return
        self._last_bytes = made.nbytes
        is_cast = plain and sources[0].dtype != made.dtype
        if is_cast and made.dtype not in self._origins.casts and self._runs_of(sources[0]):
            self._origins.casts[made.dtype] = sources[0].dtype
        same_bytes = plain and sum(each.nbytes for each in sources) == size
        if not same_bytes or any(each.dtype != made.dtype for each in sources):
            return
        runs = self._interleaved(sources, math.prod(made.shape[:dim]))
        if not runs:
            return
        self._origins.note_copy(holder, runs)
        is_new = func is not Tensor.copy_ and "out" not in kwargs
        if is_new and (free := self._origins.free_instead(made.untyped_storage())) is not None:
            internals.set_storage(result, free)

    def _runs_of(self, source: Tensor) -> list[Run] | None:
        if isinstance(source, HostView):
            return self._origins.runs_noted(source._weight, *span_of(source))
        return self._origins.runs_of(bare(source))

    def _interleaved(self, sources: Sequence[Tensor], rounds: int) -> list[Run] | None:
        shares = []
        for source in sources:
            if source.nbytes // rounds < LEAST_RUN_BYTES or not (runs := self._runs_of(source)):
                return None
            shares.append(runs)
        return interleaved(shares, rounds)
