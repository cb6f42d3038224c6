"""The instance attributes that offloading gives a module, and how to take them off again."""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from aimdo_core.engine.model import Model
from aimdo_core.tensor.offloaded import OffloadedTensor, Untraceable
from aimdo_core.torch_compat.internals import APPLY, SAVE_TO_STATE_DICT, own_parameters

from . import forwards, rnn

_RECORD = "_aimdo_patches"
_ABSENT = object()


@dataclass
class Root:
    """What makes a module the one that was offloaded, rather than a part of it."""

    model: Model
    restore: Callable[[nn.Module], object]


@dataclass
class _Record:
    root: Root | None
    # By attribute name: what we put there, and what was there before.
    replaced: dict[str, tuple[Any, Any]] = field(default_factory=dict)


def root_of(module: nn.Module) -> Root | None:
    record: _Record | None = vars(module).get(_RECORD)
    return record.root if record else None


def _without_patches(attributes: dict[str, Any]) -> None:
    record = attributes.pop(_RECORD, None)
    for name, (ours, previous) in record.replaced.items() if record else ():
        # If somebody has wrapped ours since, it stays: it does no harm with plain weights.
        if attributes.get(name) is ours:
            del attributes[name]
            if previous is not _ABSENT:
                attributes[name] = previous


def unpatch(module: nn.Module) -> None:
    root = root_of(module)
    if root:
        root.model.module = None
    _without_patches(vars(module))


def _restoring_for_cpu(module: nn.Module, root: Root) -> Callable[..., Any]:
    move = module.to

    @functools.wraps(move)
    def to(*args: Any, **kwargs: Any) -> Any:
        where = kwargs.get("device", args[0] if args else None)
        device = torch.device(where) if isinstance(where, (str, torch.device)) else None
        if device and device.type == "cpu" != root.model.device.torch_device.type:
            root.restore(module)
        return move(*args, **kwargs)

    return to


def _for_state_dict(tensor: OffloadedTensor) -> torch.Tensor:
    """One that is packed or in a file stays so: libraries take a state dict to pick an adapter."""
    if tensor._weight.is_in_ram:
        return tensor._weight.lend_host_view(tensor)
    tensor.__class__ = Untraceable
    return tensor


def patch(module: nn.Module, root: Root | None = None) -> None:
    root = root or root_of(module)
    unpatch(module)
    attributes, record = vars(module), _Record(root)
    save, apply = getattr(module, SAVE_TO_STATE_DICT), getattr(module, APPLY)
    get_state = module.__getstate__

    def save_host_tensors(destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save(destination, prefix, keep_vars)
        for name in () if keep_vars else own_parameters(module):
            tensor = destination.get(prefix + name)
            if isinstance(tensor, OffloadedTensor):
                destination[prefix + name] = _for_state_dict(tensor)

    def apply_without_swapping(change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        """torch would swap each weight for itself, which fails if anything refers to it."""
        hidden = []

        def changed(tensor: torch.Tensor) -> Any:
            result = change(tensor)
            if result is tensor and type(tensor) is OffloadedTensor:
                hidden.append(tensor)
                tensor.__class__ = Untraceable
            return result

        try:
            return apply(changed, *args, **kwargs)
        finally:
            for tensor in hidden:
                tensor.__class__ = OffloadedTensor

    def plain_state() -> Any:
        state = get_state()  # type: ignore[no-untyped-call]
        if isinstance(state, dict):
            state = dict(state)
            _without_patches(state)
        return state

    def offloaded_copy(memo: dict[int, Any]) -> nn.Module:
        unpatch(module)
        try:
            twin = copy.deepcopy(module, memo)
        finally:
            patch(module, root)
        patch(twin, copy.deepcopy(root, memo))
        return twin

    def compile_in_place(*args: Any, **kwargs: Any) -> None:
        type(module).compile(module, *args, **kwargs)
        patch(module)

    ours: dict[str, Any] = {
        SAVE_TO_STATE_DICT: save_host_tensors,
        APPLY: apply_without_swapping,
        "__getstate__": plain_state,
        "__deepcopy__": offloaded_copy,
    }
    original = module.forward
    forward = original if "forward" in attributes else forwards.class_forward(module)
    kernel = None if "forward" in attributes else forwards.kernel_for(module)
    if isinstance(module, nn.RNNBase) and not rnn.is_customised(module):
        ours["flatten_parameters"] = lambda: None
        ours["forward"] = forward = rnn.through_copies(module)
    if kernel:
        forward = forwards.short_cut(module, kernel, forward)
    if root:
        forward = forwards.marking_passes(root.model, forward)
        if forwards.compiles_whole(module):
            forward, ours["compile"] = forwards.starting_a_graph(forward), compile_in_place
        root.model.module = weakref.ref(module)
        ours["cpu"] = functools.partial(root.restore, module)
        ours["to"] = _restoring_for_cpu(module, root)
    if kernel or root or "forward" in ours:
        ours["forward"] = functools.update_wrapper(forward, original)

    for name, value in ours.items():
        record.replaced[name] = (value, attributes.get(name, _ABSENT))
    attributes.update(ours, **{_RECORD: record})
