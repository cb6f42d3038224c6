"""The instance attributes that offloading gives a module, and how to take them off again.

Each is bound to its module as a method is, and closes over none. So a deep copy that finds one, as
in another library's wrapper, gets it bound to the copy.
"""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeGuard

import torch
from torch import nn

from aimdo_core.base.errors import UsageError
from aimdo_core.tensor.host_view import host_view_of
from aimdo_core.tensor.offloaded import OffloadedTensor, Untraceable, is_dense, replacement_for
from aimdo_core.tensor.subclasses import SubclassProxy
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import (
    APPLY,
    SAVE_TO_STATE_DICT,
    destination_of,
    maker_of,
    own_parameters,
)
from aimdo_core.weights.materialising import close_materialised
from aimdo_core.weights.weight import Role, recently_shared

from . import casts, forwards, materialising_dicts, orphans, rnn
from . import indexing as indexing  # these two put their fast paths in place
from . import torch_layers as torch_layers
from .fast_paths import fast_path_for
from .forwards import Forward
from .inventory import originals_in, unparametrised, weights_behind
from .records import (
    RECORD,
    Attributes,
    Fingerprint,
    Former,
    Record,
    Root,
    root_of,
    without_overrides,
)

# Takes the module, and the method that it stands in for, before that method's arguments.
Wrapper = Callable[..., Any]


def remove(module: nn.Module) -> None:
    root = root_of(module)
    if root:
        root.model.module = None
    without_overrides(vars(module))
    if type(vars(module)) is Attributes:
        module.__dict__ = vars(module).copy()


def _for_state_dict(tensor: OffloadedTensor) -> torch.Tensor:
    """One that is not in RAM stays so: libraries take a state dict to pick an adapter."""
    weight = tensor._weight
    weight.try_to_unshare()
    if weight.is_in_ram:
        return host_view_of(weight, weight.host_view(tensor))
    tensor.__class__ = Untraceable
    return tensor


def _save_host_tensors(
    module: nn.Module, save: Any, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    close_materialised()  # an extension may have written to one
    count = len(destination)
    save(destination, prefix, keep_vars)
    added = list(itertools.islice(reversed(destination), len(destination) - count))
    for key in () if keep_vars else added:
        tensor = destination[key]
        if isinstance(tensor, OffloadedTensor) and not isinstance(tensor, SubclassProxy):
            destination[key] = _for_state_dict(tensor)


def _is_streamed_buffer(tensor: torch.Tensor) -> TypeGuard[OffloadedTensor]:
    if type(tensor) is not OffloadedTensor:
        return False
    return tensor._weight.role is Role.BUFFER and tensor._weight.offloaded


class _Unswappable(Untraceable):
    def detach(self) -> torch.Tensor:
        """Some modules make a parameter anew from each result, which must then keep its class."""
        return self


def _apply_without_swapping(
    module: nn.Module, apply: Any, fn: Callable[[Any], Any], *args: Any, **kwargs: Any
) -> Any:
    """torch would swap each weight for itself, which fails if anything refers to it."""
    hidden = []

    def changed(tensor: torch.Tensor) -> Any:
        result = casts.converted(fn, tensor)
        if result is tensor and type(tensor) is OffloadedTensor:
            hidden.append(tensor)
            tensor.__class__ = _Unswappable
        elif _is_streamed_buffer(tensor) and is_dense(result) and result.device == tensor.device:
            # torch puts the result in a buffer's place, where it assigns it to a parameter's data.
            return replacement_for(tensor._weight, result)
        return result

    vars(changed)["__wrapped__"] = fn  # so that its parts can tell a move
    try:
        return apply(changed, *args, **kwargs)
    finally:
        for tensor in hidden:
            tensor.__class__ = OffloadedTensor
        recently_shared.give_up()


def _offloaded_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    attributes = vars(module)
    ours = attributes.pop("__deepcopy__", None)
    try:
        duplicate = copy.deepcopy(module, memo)
    finally:
        attributes.update({"__deepcopy__": ours} if ours else {})
    install(duplicate, copy.deepcopy(root_of(module), memo))
    return duplicate


def _compile_in_place(module: nn.Module, compile: Any, *args: Any, **kwargs: Any) -> None:
    compile(*args, **kwargs)
    install(module)


def _move_to_cpu(module: nn.Module, cpu: Any) -> Any:
    root = root_of(module)
    return root.move_to_cpu(module) if root else cpu()


def _is_move_to_cpu(fn: Callable[[Any], Any], device: torch.device) -> bool:
    """The simulator's device is the CPU, which only `.cpu()` then leaves."""
    place = destination_of(fn)
    return place.type == "cpu" != device.type if place else maker_of(fn) == "Module.cpu"


def _apply_to_root(
    module: nn.Module, apply: Any, fn: Callable[[Any], Any], *args: Any, **kwargs: Any
) -> Any:
    """A module around it, such as peft's, moves it by this alone."""
    root = root_of(module)
    if root and _is_move_to_cpu(fn, root.model.device.torch_device):
        root.move_to_cpu(module)
    return _apply_without_swapping(module, apply, fn, *args, **kwargs)


def _move_to(module: nn.Module, move: Any, /, *args: Any, **kwargs: Any) -> Any:
    where, root = kwargs.get("device", args[0] if args else None), root_of(module)
    device = torch.device(where) if isinstance(where, (str, torch.device)) else None
    if root and device and device.type == "cpu" != root.model.device.torch_device.type:
        root.move_to_cpu(module)
    return move(*args, **kwargs)


def _load_and_take_in(module: nn.Module, load: Any, /, *args: Any, **kwargs: Any) -> Any:
    """At once, since with `assign=True` the model would otherwise report the CPU as its device."""
    try:
        return load(*args, **kwargs)
    finally:
        if root := root_of(module):
            root.take_in_replacements(module, True)


def _refuse_scripting(module: nn.Module) -> nn.Module:
    raise UsageError(forwards.NO_TORCHSCRIPT)


def _bind(module: nn.Module, name: str, wrapper: Wrapper) -> Any:
    never_compiled(wrapper)
    if name in vars(module):
        previous = vars(module)[name]
        return functools.update_wrapper(functools.partial(wrapper, module, previous), previous)

    @functools.wraps(getattr(type(module), name))
    @never_compiled
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, MethodType(getattr(type(self), name), self), *args, **kwargs)

    return MethodType(method, module)


def _general_forward(module: nn.Module) -> Forward:
    return forwards.given_forward if vars(module).get("forward") else forwards.class_forward


def _bind_forward(module: nn.Module, root: Root | None) -> Any:
    """None if it needs none. These take the module first, and have no frame to spare."""
    previous, general = vars(module).get("forward"), _general_forward(module)
    forward = rnn.through_copies() if rnn.is_stock(module) else general
    if materialising_dicts.are_needed(module):
        forward = materialising_dicts.marking_calls(forward)
    forward = fast_path_for(module, forward, previous) or forward
    if root:
        forward = forwards.marking_passes(forward)
        if forwards.compiles_whole(module):
            forward = forwards.starting_a_graph(forward)
    return None if forward is general else _as_forward_of(module, forward)


def _as_forward_of(module: nn.Module, forward: Forward) -> Any:
    if previous := vars(module).get("forward"):
        return functools.update_wrapper(functools.partial(forward, module, previous), previous)
    return MethodType(functools.update_wrapper(forward, type(module).forward), module)


def install(module: nn.Module, root: Root | None = None) -> None:
    root = root or root_of(module)
    remove(module)
    wrappers: dict[str, Wrapper] = {
        SAVE_TO_STATE_DICT: _save_host_tensors,
        APPLY: _apply_without_swapping,
    }
    if materialising_dicts.are_needed(module):
        materialising_dicts.install(module)
    if not root:
        wrappers["to"] = casts.to_in_passing
    if rnn.is_stock(module):
        wrappers["flatten_parameters"] = lambda module, flatten: None
    if root:
        root.model.module, root.fingerprint = weakref.ref(module), Fingerprint(module)
        wrappers |= {
            APPLY: _apply_to_root,
            "cpu": _move_to_cpu,
            "to": _move_to,
            "load_state_dict": _load_and_take_in,
        }
        if forwards.compiles_whole(module):
            wrappers["compile"] = _compile_in_place
    ours = {name: _bind(module, name, wrapper) for name, wrapper in wrappers.items()}
    ours["__deepcopy__"] = MethodType(_offloaded_copy, module)
    ours["__prepare_scriptable__"] = MethodType(_refuse_scripting, module)
    if forward := _bind_forward(module, root):
        ours["forward"] = forward
    _put_on(module, ours, Record(root, offloaded=_offloaded_in(module)), is_root=bool(root))


def install_on_unread(module: nn.Module, wrapper: Callable[[Forward], Forward]) -> None:
    ours = {"forward": _as_forward_of(module, wrapper(_general_forward(module)))}
    _put_on(module, ours, Record(None, is_unread=True), is_root=True)


def _offloaded_in(module: nn.Module) -> dict[str, Former]:
    """A parametrised tensor counts, since it may be folded into a weight of that name."""
    own = {attribute: [tensor] for attribute, tensor in own_parameters(module).items()}
    return {
        attribute: Former(unparametrised(weight.name), weakref.ref(weight.model))
        for attribute, tensors in (own | originals_in(module)).items()
        for weight in weights_behind(tensors)
    }


def _put_on(module: nn.Module, ours: dict[str, Any], record: Record, *, is_root: bool) -> None:
    if type(vars(module)) is dict:
        module.__dict__ = Attributes(vars(module))
    attributes = vars(module)
    record.replaced = {name: (value, attributes.get(name)) for name, value in ours.items()}
    attributes.update(ours, **{RECORD: record})
    orphans.watch(module, is_root=is_root)
