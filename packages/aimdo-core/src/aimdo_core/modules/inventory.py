"""Which of a module's tensors are offloaded, which could be, and which stay on the device.

A quantised weight is usually a tensor subclass that keeps its bytes in inner tensors. Those are
what is offloaded, so its class, its metadata and its kernels stay as they are.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from aimdo_core.engine.weight import Weight
from aimdo_core.tensor.offloaded import OffloadedTensor, WeightView

from . import rnn
from .spans import MIN_WEIGHT_BYTES


class Inner(NamedTuple):
    owner: torch.Tensor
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


def weights_behind(parameters: Iterable[torch.Tensor | None]) -> list[Weight]:
    tensors: list[torch.Tensor | None] = []
    for parameter in parameters:
        tensors.append(parameter)
        if is_wrapper(parameter):
            tensors += (inner.tensor for inner in inner_tensors(parameter))
    return list(dict.fromkeys(t._weight for t in tensors if isinstance(t, OffloadedTensor)))


def weights_of(modules: Iterable[nn.Module]) -> list[Weight]:
    return weights_behind(parameter for module in modules for parameter in module.parameters())


def unmovable(module: nn.Module) -> set[int]:
    """The ids of parameters that an RNN would hand to cuDNN from code that is not torch's."""
    parts = (part for part in module.modules() if rnn.is_customised(part))
    return {id(parameter) for part in parts for parameter in part.parameters()}


def _kept_bytes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, OffloadedTensor):
        return 0
    if not is_wrapper(tensor):
        return tensor.numel() * tensor.element_size()
    flatten = getattr(tensor, "__tensor_flatten__", None)
    names = {*vars(tensor), *(flatten()[0] if flatten else ())}
    inner = {id(value): value for value in (getattr(tensor, name) for name in names)}
    return sum(_kept_bytes(value) for value in inner.values() if isinstance(value, torch.Tensor))


def kept_on_device(module: nn.Module) -> dict[str, int]:
    """The sizes of parameters and buffers that are large, but not offloaded."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    sizes = ((name, _kept_bytes(tensor)) for name, tensor in tensors)
    return {name: size for name, size in sizes if size >= MIN_WEIGHT_BYTES}
