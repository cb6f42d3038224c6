"""`restore`."""

import threading
import weakref
from functools import partial

import torch
from torch import nn

from aimdo_core.base.errors import UsageError
from aimdo_core.base.interrupts import holding
from aimdo_core.base.progress import Progress
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.internals import inference_mode, own_parameters, stock_apply
from aimdo_core.torch_compat.plain_tensors import bare
from aimdo_core.weights.materialising import close_materialised
from aimdo_core.weights.weight import Weight

from . import overrides
from .inventory import attached_in, inner_tensors, is_wrapper, weights_of
from .records import root_of
from .replacer import Replacer
from .targets import modules_of


def restore(target: object) -> None:
    for module in modules_of(target).values():
        restore_module(module)


def _on_host(tensor: OffloadedTensor) -> torch.Tensor:
    return tensor._weight.host_view(bare(tensor))


def _restore_inner_tensors(part: nn.Module) -> None:
    """By way of the device, as they came."""
    for parameter in own_parameters(part).values():
        for inner in inner_tensors(parameter):
            if isinstance(inner.tensor, OffloadedTensor):
                inner.replace(_on_host(inner.tensor).to(inner.tensor.device))
    stock_apply(part, lambda tensor: tensor.cpu(), recurse=False)


def _put_back(module: nn.Module, weights: list[Weight]) -> None:
    if any(weight.model.calls - {threading.get_ident()} for weight in weights):
        raise UsageError(
            "another thread is running this model: let its call end before you restore it"
        )
    with Progress("reading weights", sum(weight.size for weight in weights)) as progress:
        for weight in weights:
            weight.load()  # first, since it may fail
            progress.advance(weight.size)
    for weight in weights:
        weight.remove()
    for inner in [inner for part in module.modules() for inner in attached_in(part)]:
        if isinstance(inner.tensor, OffloadedTensor):
            inner.replace(_on_host(inner.tensor))
    tensors = (*module.parameters(), *module.buffers())
    ours = [tensor for tensor in tensors if isinstance(tensor, OffloadedTensor)]
    Replacer(module).replace((tensor, _on_host(tensor)) for tensor in ours)
    for part in module.modules():
        overrides.remove(part)
        if any(map(is_wrapper, own_parameters(part).values())):
            _restore_inner_tensors(part)
    module.cpu()
    for device in {weight.model.device for weight in weights}:
        device.client_left()


def restore_module(module: nn.Module) -> nn.Module:
    close_materialised()
    weights = weights_of([module])
    if not weights and not root_of(module):
        return module
    locks = [model.lock for model in sorted({weight.model for weight in weights}, key=id)]
    with inference_mode(False):
        holding(locks, partial(_put_back, module, weights))
    references = list(map(weakref.ref, weights))
    del weights
    # After `.cpu()`, a state dict or a view from before is the model's no longer.
    for weight in filter(None, map(weakref.ref.__call__, references)):
        weight.leave_ram()
    return module
