"""`restore`, and a move to the CPU, which leaves weights in their files until they are needed."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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

from . import computed_weights, overrides, unread
from .inventory import attached_in, inner_tensors, is_wrapper, weights_of
from .records import root_of
from .replacer import Replacer
from .targets import modules_of


class Left(NamedTuple):
    """How a module was offloaded before it moved to the CPU."""

    module: weakref.ref[nn.Module]
    device_type: str
    compress: bool | None


# By id, since a module may define its own equality.
_left: dict[int, Left] = {}


def left_by(module: nn.Module) -> Left | None:
    return _left.get(id(module))


def forget(module: nn.Module) -> None:
    for part in module.modules() if _left else ():
        _left.pop(id(part), None)


def restore(target: object) -> None:
    for module in modules_of(target).values():
        _end_offloading(module, lambda: set())
        for part in filter(left_by, module.modules()):
            part.cpu()  # its move may have been interrupted
        forget(module)
        unread.read_in(module)


def move_to_cpu(module: nn.Module) -> nn.Module:
    if root := root_of(module):
        key = id(module)
        reference = weakref.ref(module, lambda _: _left.pop(key, None))
        compress = root.model.packing.compress
        _left[key] = Left(reference, root.model.device.torch_device.type, compress)
    _end_offloading(module, partial(unread.weights_to_leave, module))
    return module


def _on_host(tensor: OffloadedTensor) -> torch.Tensor:
    return tensor._weight.host_view(bare(tensor))


def _restore_inner_tensors(part: nn.Module) -> None:
    """By way of the device, as they came."""
    for parameter in own_parameters(part).values():
        for inner in inner_tensors(parameter):
            if isinstance(inner.tensor, OffloadedTensor):
                inner.replace(_on_host(inner.tensor).to(inner.tensor.device))
    stock_apply(part, lambda tensor: tensor.cpu(), recurse=False)


def _put_back(module: nn.Module, weights: list[Weight], choose: Callable[[], set[Weight]]) -> None:
    if any(weight.model.calls - {threading.get_ident()} for weight in weights):
        raise UsageError(
            "another thread is running this model: let its call end before you restore it"
        )
    left = choose()
    to_read = [weight for weight in weights if weight not in left]
    with Progress("reading weights", sum(weight.size for weight in to_read)) as progress:
        for weight in to_read:
            weight.load()  # first, since it may fail
            progress.advance(weight.size)
    for part in module.modules():
        computed_weights.make_ordinary(part)
    for weight in weights:
        weight.remove()
    for inner in [inner for part in module.modules() for inner in attached_in(part)]:
        if isinstance(inner.tensor, OffloadedTensor):
            inner.replace(_on_host(inner.tensor))
    tensors = (*module.parameters(), *module.buffers())
    ours = [tensor for tensor in tensors if isinstance(tensor, OffloadedTensor)]
    in_files = [tensor for tensor in ours if tensor._weight in left]
    Replacer(module).replace([(t, _on_host(t)) for t in ours if t._weight not in left])
    unread.leave_in_files(module, in_files)
    for part in module.modules():
        overrides.remove(part)
        if any(map(is_wrapper, own_parameters(part).values())):
            _restore_inner_tensors(part)
    module.cpu()
    unread.wait_for_a_call(module)
    for device in {weight.model.device for weight in weights}:
        device.client_left()


def _end_offloading(module: nn.Module, choose: Callable[[], set[Weight]]) -> None:
    """`choose` gives the weights that stay in their files."""
    close_materialised()
    weights = weights_of([module])
    if not weights and not root_of(module):
        return
    locks = [model.lock for model in sorted({weight.model for weight in weights}, key=id)]
    with inference_mode(False):
        holding(locks, partial(_put_back, module, weights, choose))
    references = list(map(weakref.ref, weights))
    del weights
    # After `.cpu()`, a state dict or a view from before is the model's no longer.
    for weight in filter(None, map(weakref.ref.__call__, references)):
        weight.leave_ram()
