"""A stack of experts plus an adapter's update, computed once it is known which slices are read.

The adapter's own operator then runs at its own shapes, since a product of fewer slices may get
another kernel. Only the slices that are read are brought to it. The others hold anything, and
affect only slices of the result that nobody sees.

That is valid only while the operands stay as they are, so it is done only within an adapter's call.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from aimdo_core.base.errors import warn_once
from aimdo_core.base.interrupts import Result, then_always
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import tensor_like, view_like
from aimdo_core.weights.weight import Weight

from . import slices
from .deferred import Deferred, Recipe, bytes_like
from .offloaded import OffloadedTensor, blank, wrap
from .operators import Window
from .traits import traits_of

_aten = torch.ops.aten
# Each run passes over the whole stack a few times in VRAM, which is some 50 times as fast as the
# bus. So by then, uploading all of it would have cost about as much.
MOST_RUNS = 16


def warn_of_whole_stacks(reason: str) -> None:
    warn_once(
        f"an adapter on fused experts makes every token read all of them, since {reason}. Merge "
        "the adapter into the model to upload only the routed experts."
    )


class _Call:
    """Of an adapter's layer, and of those that it wraps."""

    def __init__(self, hints: list[torch.Tensor]) -> None:
        self.hints = hints
        self.results = weakref.WeakSet[_Update]()
        # The stacks that may be adapted lazily, and those that have been.
        self.allowed: set[Weight] = set()
        self.adapted: set[Weight] = set()


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()


def run_adapter(run: Callable[[], Result], stacks: list[Weight], arguments: Any) -> Result:
    """`run` calls a layer that adapts `stacks`, and needs no gradients if there are any. Indices
    among its `arguments` are taken as a hint of the slices that it will read."""
    outer = _thread.call
    call = outer or _Call(list(filter(slices.is_indices, tensors_in(arguments, torch.Tensor))))
    call.allowed.update(stacks)

    def enter() -> Result:
        _thread.call = call
        return run()

    result = then_always(enter, partial(setattr, _thread, "call", outer))
    if not call.adapted.issuperset(stacks):
        warn_of_whole_stacks("it does more than add to a stack of its own dtype")
    for update in () if outer else list(call.results):  # their operands may change from now on
        update.keep()
    return result


def adapt(change: Callable[[torch.Tensor], torch.Tensor], stack: Any) -> torch.Tensor:
    """`change(stack)`, which is deferred if it can be."""
    call = _thread.call
    if not (call and slices.is_stack(stack) and stack._weight in call.allowed):
        return change(stack)
    if not stack.is_contiguous() or stack.nbytes != stack._weight.size:
        return change(stack)
    original: _Original = blank(_Original, stack, stack.device)
    original._stack, original._call = wrap(stack._weight, stack), call
    return _unwrapped(change(original))


def _keeps_slices_apart(func: Any, stack: torch.Tensor, operands: list[Any]) -> bool:
    """And gives a result like the stack. Operands that do not fit are left to fail at once."""
    kinds = (torch.Tensor, torch.nn.Parameter, OffloadedTensor)
    like = (stack.dtype, stack.device, torch.strided)
    if not all(type(t) in kinds and (t.dtype, t.device, t.layout) == like for t in operands):
        return False
    shapes = [each.shape for each in operands]
    if func is _aten.baddbmm.default and stack.dim() == 3:
        (count, rows, columns), rank = stack.shape, shapes[0][-1:]
        return shapes == [(count, rows, *rank), (count, *rank, columns)]
    return func is _aten.add.Tensor and shapes == [stack.shape]


class _Original(torch.Tensor):
    """What an adapter is given for the stack, to see what it does with it."""

    _stack: OffloadedTensor
    _call: _Call

    __torch_function__ = internals.no_torch_function

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, *operands = args
        if not (type(first) is cls and _keeps_slices_apart(func, first, operands)):
            return func(*map_tensors(_unwrapped, args), **map_tensors(_unwrapped, kwargs or {}))
        stack, call, others = first._stack, first._call, [each.detach() for each in operands]
        update = _Update(stack, lambda base: func(base, *others, **kwargs or {}), call.hints)
        call.results.add(update)
        call.adapted.add(stack._weight)
        return Adapted.of(update, stack)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._stack if isinstance(tensor, _Original) else tensor


Change = Callable[[torch.Tensor], torch.Tensor]


def _compute(change: Change, base: torch.Tensor) -> torch.Tensor:
    """The result's bytes. Autocast has had its say, before the operator was deferred."""
    autocast = getattr(internals.DispatchKey, f"Autocast{base.device.type.upper()}")
    with internals.inference_mode(False), internals.excluding_dispatch_key(autocast, True):
        return bytes_like(base, change(base))


class _Update(Recipe):
    def __init__(self, stack: OffloadedTensor, change: Change, hints: list[torch.Tensor]) -> None:
        super().__init__(stack.nbytes, stack.device, lambda a, b: _compute(change, stack)[a:b])
        self.stack, self._change, self._hints = stack, change, hints
        # The last result for views, the slices that are right in it, and how many there have been.
        self._values: torch.Tensor | None = None
        self._valid: set[int] = set()
        self._runs = 0

    def on_device(self) -> torch.Tensor:
        """With no further copy."""
        return _compute(self._change, self.stack) if self.kept is None else self.kept

    def keep(self) -> None:
        if self.kept is None:
            warn_of_whole_stacks("the adapted stack is read whole, or kept beyond its layer's call")
        self._values = None
        super().keep()

    def over(self, window: Window | None) -> torch.Tensor:
        """Right in the window's slices. With no window, the stack has no cache to lose."""
        if window:
            return _compute(self._change, tensor_like(self.stack, *window))
        self.kept = self.on_device()
        return self.kept

    def for_views(self, views: list[Adapted]) -> torch.Tensor:
        """A loop reads one slice at a time, so the hints let one run serve all of them."""
        weight = self.stack._weight
        read = {index for view in views for index in slices.viewed_by(weight, view)}
        if self._values is not None and read <= self._valid:
            return self._values
        is_whole = len(read) == weight.segment.slices or self._runs >= MOST_RUNS
        if is_whole or weight.model.device.is_capturing():  # where the host cannot read hints
            self.keep()
            return self.on_device()
        hints, self._hints, self._values = self._hints, [], None
        self._runs += 1
        self._valid, window = slices.on_listed(weight, read, hints)
        self._values = self.over(window)
        return self._values


class Adapted(Deferred):
    """The result of an adapter's operator, or a view of that."""

    @classmethod
    def _run(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(func)
        is_view = traits.view or func.overloadpacket.__name__ == internals.HIDDEN_VIEW
        if is_view or traits.needs_decomposing or traits.written:
            return super()._run(func, args, kwargs)
        views: dict[Recipe, list[Adapted]] = {}
        for view in tensors_in((args, kwargs), Adapted):
            views.setdefault(view._recipe, []).append(view)
        values = {key: _bytes_read(func, args, kwargs, key, views[key]) for key in views}

        def plain(tensor: torch.Tensor) -> torch.Tensor:
            return view_like(tensor, values[tensor._recipe]) if type(tensor) is cls else tensor

        # An operator that arrives whole calls others, which autocast must see.
        arrives_whole = traits.composite and torch.is_inference_mode_enabled()
        given, named = map_tensors(plain, args), map_tensors(plain, kwargs)
        with internals.as_called() if arrives_whole else nullcontext():
            return func(*given, **named)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A deferred copy would outlast the call unnoticed."""
        return self.kept().clone()


def _bytes_read(
    func: Any, args: Any, kwargs: dict[str, Any], recipe: Recipe, views: list[Adapted]
) -> torch.Tensor:
    """All of them, but right only where the operator reads."""
    if not isinstance(recipe, _Update) or recipe.kept is not None or "as_strided" in func.__name__:
        recipe.keep()
        return recipe.on_device()
    slicing = traits_of(func).slicing
    if slicing and len(views) == 1 and views[0] is args[slicing.stack]:
        # It chooses the same slices of the stack, which is laid out alike.
        weight, alike = recipe.stack._weight, list(args)
        alike[slicing.stack] = wrap(weight, views[0])
        if (chooser := slices.chooser_of(slicing, alike, kwargs)) is not None:
            return recipe.over(slices.on_chosen(func, slicing, alike, weight, chooser))
    return recipe.for_views(views)
