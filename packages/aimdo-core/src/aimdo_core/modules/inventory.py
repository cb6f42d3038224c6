"""Which of a module's tensors are offloaded, which could be, and which stay on the device.

A quantised weight is a tensor subclass. If it keeps its bytes in inner tensors, those are what is
offloaded. If it holds them itself, it is, along with the tensors that are attached to it, such as
scales. Either way its class, its metadata and its kernels stay as they are.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from aimdo_core.tensor.deferred import Deferred
from aimdo_core.tensor.identity import own_class, users_attributes
from aimdo_core.tensor.offloaded import OffloadedTensor, WeightView, is_dense, is_movable
from aimdo_core.torch_compat.internals import own_buffers, own_parameters, storage_identity
from aimdo_core.torch_compat.plain_tensors import bare
from aimdo_core.weights.weight import Weight

from . import rnn
from .spans import MIN_WEIGHT_BYTES

# HQQ keeps its scales in a dict. A list that is longer than this is a vocabulary, or the like.
LOOSE_DEPTH, MOST_MEMBERS = 2, 1024
LEAST_ADDRESS = 1 << 20  # a layer's sizes are smaller, and no system maps memory below it
_PLAIN = (str, float, Enum, torch.dtype, torch.device, torch.Tensor)
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


class Inner(NamedTuple):
    owner: object
    attribute: str
    tensor: torch.Tensor

    def replace(self, tensor: torch.Tensor) -> None:
        vars(self.owner)[self.attribute] = tensor


def is_wrapper(tensor: torch.Tensor | None) -> bool:
    """Whether it is somebody else's subclass, which runs its operators itself."""
    return (
        tensor is not None
        and not isinstance(tensor, WeightView)
        and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def inner_tensors(wrapper: torch.Tensor | None) -> Iterator[Inner]:
    if wrapper is None or not is_wrapper(wrapper):
        return
    for attribute, value in list(vars(wrapper).items()):
        if isinstance(value, torch.Tensor) and is_wrapper(value):
            yield from inner_tensors(value)
        elif isinstance(value, torch.Tensor):
            yield Inner(wrapper, attribute, value)


def _tensors_in(owner: object) -> Iterator[Inner]:
    """Its attributes, and those of the plain objects among them."""
    for attribute, value in users_attributes(owner).items():
        if isinstance(value, torch.Tensor):
            yield Inner(owner, attribute, value)
        elif hasattr(value, "__dict__") and not callable(value):
            pairs = vars(value).items()
            yield from (Inner(value, *pair) for pair in pairs if isinstance(pair[1], torch.Tensor))


def attached_to(tensor: torch.Tensor | None) -> list[Inner]:
    return list(_tensors_in(tensor)) if tensor is not None and own_class(tensor) else []


def attached_in(part: nn.Module) -> list[Inner]:
    """With the layer's own aliases of them, which would keep their memory."""
    quantised = [tensor for tensor in own_tensors(part) if own_class(tensor)]
    attached = [inner for tensor in quantised for inner in attached_to(tensor)]
    memory = {_memory_of(tensor) for tensor in (*quantised, *(each.tensor for each in attached))}
    aliases = _tensors_in(part) if quantised else ()
    return attached + [inner for inner in aliases if _memory_of(inner.tensor) in memory]


def aliases_in(part: nn.Module, tensor: torch.Tensor) -> list[Inner]:
    """The layer's own names for all of that tensor, as bitsandbytes' 8-bit layer keeps one."""
    whole = bare(tensor)
    return [
        inner
        for inner in _tensors_in(part)
        if is_movable(inner.tensor)
        and is_movable(tensor)
        and bare(inner.tensor).device == whole.device
        and bare(inner.tensor).is_set_to(whole)
    ]


def _memory_of(tensor: torch.Tensor) -> int:
    if isinstance(tensor, WeightView):
        return id(tensor._weight)
    return storage_identity(bare(tensor).untyped_storage()) if is_movable(tensor) else id(tensor)


def own_tensors(part: nn.Module) -> list[torch.Tensor]:
    tensors = (*own_parameters(part).values(), *own_buffers(part).values())
    return [tensor for tensor in tensors if tensor is not None]


def originals_in(part: Any) -> dict[str, list[torch.Tensor]]:
    """For each tensor that it parametrises, those that it is computed from."""
    lists = part.parametrizations.items() if is_parametrized(part) else ()
    return {name: own_tensors(originals) for name, originals in lists}


def unparametrised(name: str) -> str:
    """The name of the tensor that an original stands for."""
    return re.sub(r"\bparametrizations\.(\w+)\.original\d*$", r"\1", name)


def weights_behind(tensors: Iterable[torch.Tensor | None]) -> list[Weight]:
    found: list[torch.Tensor | None] = []
    for tensor in tensors:
        found.append(tensor)
        if type(tensor) not in (OffloadedTensor, nn.Parameter, torch.Tensor):
            found += (inner.tensor for inner in (*inner_tensors(tensor), *attached_to(tensor)))
    return list(dict.fromkeys(t._weight for t in found if isinstance(t, OffloadedTensor)))


def tensors_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    parts = (part for module in modules for part in module.modules())
    return [tensor for part in parts for tensor in own_tensors(part)]


def weights_of(modules: Iterable[nn.Module]) -> list[Weight]:
    return weights_behind(tensors_of(modules))


def staying_parameters(module: nn.Module) -> set[int]:
    """The ids of parameters that an RNN would hand to cuDNN from code that is not torch's."""
    parts = (part for part in module.modules() if rnn.is_customised(part))
    return {id(parameter) for part in parts for parameter in part.parameters()}


def kept_bytes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, OffloadedTensor):
        return 0 if tensor._weight.kept is None else tensor._weight.size
    if isinstance(tensor, Deferred):
        return 0 if tensor._recipe.kept is None else tensor._recipe.size
    if not is_wrapper(tensor):
        return tensor.numel() * tensor.element_size()
    flatten = getattr(tensor, "__tensor_flatten__", None)
    names = {*vars(tensor), *(flatten()[0] if flatten else ())}
    inner = {id(value): value for value in (getattr(tensor, name) for name in names)}
    return sum(kept_bytes(value) for value in inner.values() if isinstance(value, torch.Tensor))


def _tensors_under(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Down to that depth of containers and plain objects."""
    members: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, torch.Tensor):
        yield from () if value.is_meta else [(name, value)]
    elif isinstance(value, (list, tuple)):
        members = enumerate(value)
    elif isinstance(value, dict):
        members = list(dict.items(value))
    elif not callable(value):
        members = list(getattr(value, "__dict__", {}).items())
    for key, member in islice(members, MOST_MEMBERS if depth else 0):
        yield from _tensors_under(f"{name}.{key}", member, depth - 1)


def _loose_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Those that its layers hold in plain attributes, where its own are and in other memory."""
    loose = [
        pair
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _TORCHS_ATTRIBUTES
        for pair in _tensors_under(f"{prefix}.{name}".lstrip("."), value, LOOSE_DEPTH)
    ]
    own = tensors_of([module]) if loose else []
    devices, seen = {tensor.device for tensor in own}, set(map(_memory_of, own))
    for name, tensor in loose:
        if is_dense(tensor) and not tensor.untyped_storage().resizable():
            continue  # it only points to memory, as an extension's handle does
        if tensor.device in devices and (memory := _memory_of(tensor)) not in seen:
            seen.add(memory)
            yield name, tensor


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, set, dict)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    if isinstance(value, int):
        return abs(value) < LEAST_ADDRESS
    return value is None or isinstance(value, _PLAIN)


def has_handles(part: nn.Module) -> bool:
    """Whether it holds anything by which an extension may know the addresses of its buffers."""
    return not all(
        _is_plain(value) for name, value in vars(part).items() if name not in _TORCHS_ATTRIBUTES
    )


def kept_on_device(module: nn.Module) -> dict[str, int]:
    """The sizes of its tensors that are large, but not offloaded."""
    tensors = (*module.named_parameters(), *module.named_buffers(), *_loose_tensors(module))
    sizes = ((name, kept_bytes(tensor)) for name, tensor in tensors)
    return {name: size for name, size in sizes if size >= MIN_WEIGHT_BYTES}
