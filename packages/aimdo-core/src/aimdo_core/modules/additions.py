"""Offloads the parameters that a model gains, a few at a time, so that they never gather.

A few stay ordinary tensors, which cost the host less: an adapter has hundreds of small ones.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import nn

from aimdo_core.base.errors import warn_once
from aimdo_core.engine.model import Model
from aimdo_core.tensor.identity import own_class
from aimdo_core.tensor.offloaded import is_dense
from aimdo_core.torch_compat.internals import holders_of, inference_mode, without_function_modes
from aimdo_core.torch_compat.plain_tensors import other_holders
from aimdo_core.weights.weight import recently_shared

from . import inventory, overrides
from .converter import WORTH_A_WARNING_BYTES, Converter, spans_to_take
from .records import RECORD, Root, note_places, places, root_of
from .spans import MIN_WEIGHT_BYTES, Named

Parts = dict[str, nn.Module]

# They may take this share of the VRAM that weights could have.
ROOM_PER_ADDITIONS = 16


def _allowance(model: Model) -> int:
    return int(model.device.info().held_bytes + model.device.spare_bytes()) // ROOM_PER_ADDITIONS


def _gained_by(parts: Parts) -> Iterator[tuple[str, torch.Tensor]]:
    """In a layer that has been offloaded, buffers and a quantiser's own tensors have stayed for a
    reason: native code may have their addresses."""
    for prefix, part in parts.items():
        is_new = RECORD not in vars(part)
        parameters = part.named_parameters(prefix, recurse=False)
        yield from (pair for pair in parameters if is_new or not own_class(pair[1]))
        yield from part.named_buffers(prefix, recurse=False) if is_new else ()


def _bytes_on_device(tensors: Named, model: Model) -> int:
    here = (each for _, each in tensors if each.device == model.device.torch_device)
    return sum(size for size in map(inventory.kept_bytes, here) if size >= MIN_WEIGHT_BYTES)


def _still_in(module: nn.Module, root: Root) -> Parts:
    parts = {}
    for prefix, part in root.added.items():
        with suppress(AttributeError):
            parts.update({prefix: part} if module.get_submodule(prefix) is part else {})
    return parts


def _offload(parts: Parts, module: nn.Module, model: Model) -> None:
    """A parameter that autograd holds stays: DistributedDataParallel would not see the gradients of
    its successor."""
    staying, converter = inventory.staying_parameters(module), Converter(module, model)
    named = {
        id(tensor): (name, tensor)
        for prefix, part in parts.items()
        for name, tensor in _gained_by({prefix: part})
        if is_dense(tensor) and tensor.device == model.device.torch_device
        if isinstance(tensor, nn.Parameter)
        or not (tensor.requires_grad or inventory.has_handles(part))
        if id(tensor) not in staying and holders_of(tensor) == 1
    }
    spans = spans_to_take(named.values(), model.device)
    named.clear()
    for span in spans:
        is_held = other_holders(span.tensors[0].untyped_storage()) > len(span.tensors)
        converter.take(span, as_alias=is_held)
    for prefix, part in parts.items():
        tensors = inventory.own_tensors(part)
        if RECORD not in vars(part) or not any(map(own_class, tensors)):
            converter.take_as_they_are(part, prefix)
        elif inventory.weights_behind(tensors):
            overrides.install(part)
    recently_shared.give_up()


def take_in_additions(module: nn.Module, root: Root) -> None:
    """If they have outgrown their allowance, and no graph may have their addresses."""
    model = root.model
    if not root.added_bytes or model.placer.graphs or model.device.is_capturing():
        return
    if root.added_bytes <= (allowance := _allowance(model)):
        return
    with model.lock, inference_mode(False), without_function_modes():
        parts = _still_in(module, root)
        sizes = {name: _bytes_on_device(_gained_by({name: parts[name]}), model) for name in parts}
        root.added_bytes = sum(sizes.values())
        if root.added_bytes <= allowance:
            return
        parts = {name: part for name, part in parts.items() if sizes[name]}
        _offload(parts, module, model)
        root.added_bytes = 0
        for name in parts:
            del root.added[name]
    if _bytes_on_device(_gained_by(parts), model) > max(allowance, WORTH_A_WARNING_BYTES):
        warn_once(
            "some tensors that an offloaded model has gained stay on the device, as "
            "aimdo.stats(model).kept_names shows: add such layers on the CPU, and then move them"
        )


def note(root: Root, parts: Parts, coming: Named = ()) -> None:
    root.added.update(parts)
    root.added_bytes += _bytes_on_device((*_gained_by(parts), *coming), root.model)
    if root.added_bytes and root.fingerprint:
        root.fingerprint.expire()


def _whereabouts(part: nn.Module) -> tuple[nn.Module, Root, str] | None:
    """Its model, and its name there. What a pass or aimdo itself changes is looked at later."""
    if torch.compiler.is_dynamo_compiling() or not (place := places.get(id(part))):
        return None
    if (module := place.module()) is None or not (root := root_of(module)):
        return None
    is_busy = threading.get_ident() in root.model.calls or root.model.holds_lock()
    return None if is_busy else (module, root, place.prefix)


def _take_from_the_cpu(part: nn.Module, prefix: str, model: Model) -> None:
    """Its buffers and quantised tensors, before any native code can have their addresses."""
    waiting = [each for each in inventory.own_tensors(part) if each.is_cpu]
    large = (each for each in waiting if inventory.kept_bytes(each) >= MIN_WEIGHT_BYTES)
    if all(type(each) is nn.Parameter for each in large):
        return
    with model.lock, inference_mode(False):
        converter, buffers = Converter(part, model), part.named_buffers(prefix, recurse=False)
        dense = ((name, t) for name, t in buffers if t.is_cpu and is_dense(t))
        for span in spans_to_take(
            (pair for pair in dense if not pair[1].requires_grad), model.device
        ):
            converter.take(span)
        converter.take_quantised(part, prefix)


def move(part: nn.Module, place: torch.device, apply: Callable[[], nn.Module]) -> nn.Module:
    """`apply` moves it there. If that is its model's device, it is offloaded, unless restored."""
    if not (found := _whereabouts(part)):
        return apply()
    module, root, prefix = found
    home = root.model.device.torch_device
    if not (RECORD in vars(part) or root.added.get(prefix) is part):
        return apply()
    if place.type == home.type != "cpu" and place.index in (None, home.index):
        _take_from_the_cpu(part, prefix, root.model)
    moved = apply()
    note(root, {prefix: part})
    take_in_additions(module, root)
    return moved


def _before_registration(part: nn.Module, name: str, new: nn.Module | nn.Parameter | None) -> None:
    """Takes in only what came before, since the new one is often filled next."""
    if new is None or not (found := _whereabouts(part)):
        return
    module, root, prefix = found
    take_in_additions(module, root)
    if isinstance(new, nn.Module):
        parts = dict(new.named_modules(prefix=f"{prefix}.{name}".lstrip(".")))
        note_places(module, parts)
        note(root, parts)
    else:
        note(root, {prefix: part}, [(name, new)])


@functools.cache
def watch_for_additions() -> None:
    nn.modules.module.register_module_module_registration_hook(_before_registration)
    nn.modules.module.register_module_parameter_registration_hook(_before_registration)
