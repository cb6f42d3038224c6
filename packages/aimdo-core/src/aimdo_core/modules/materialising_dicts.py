"""A layer's dicts of parameters and buffers, which materialise what is taken from them.

weights/materialising.py says why. Only layers that stream buffers or quantised weights have them.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.backend.native import Access
from aimdo_core.experts.locked_copy import LockedCopy
from aimdo_core.tensor.identity import OUR_ATTRIBUTES, own_class, swap_tensor, wrap_like
from aimdo_core.tensor.offloaded import OffloadedTensor, wrap
from aimdo_core.tensor.subclasses import SubclassProxy
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled, starts_no_graph
from aimdo_core.torch_compat.plain_tensors import bytes_of, view_like
from aimdo_core.weights.leasing import hold
from aimdo_core.weights.materialising import (
    Materialisation,
    close_materialised,
    is_in_a_call,
    make_room_for,
    this_thread,
)
from aimdo_core.weights.weight import Role, State, Weight

from .inventory import attached_to, own_tensors, weights_behind, weights_of

_DICTS = (internals.PARAMETERS, internals.BUFFERS)
_is_compiling = torch.compiler.is_dynamo_compiling


class _Substitution(threading.local):
    pair: tuple[torch.Tensor, torch.Tensor] | None = None


substitution = _Substitution()  # a tensor, and what a fast path gives its layer in its place


class LayerState:
    def __init__(self, module: nn.Module) -> None:
        # If others run inside its call, a place in the ring that it held would hold them up.
        inside = (tensor for child in module.children() for tensor in child.parameters())
        self.is_leaf = not weights_of(module.children()) and not any(map(own_class, inside))
        self.has_run = False


class MaterialisingDict(dict[str, Any]):
    layer: LayerState

    @starts_no_graph
    def __getitem__(self, name: str) -> Any:
        tensor = dict.__getitem__(self, name)
        if _is_compiling():
            return None if tensor is None else _traced(tensor)
        return _take(self, name, tensor) if isinstance(tensor, OffloadedTensor) else tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def _traced(tensor: torch.Tensor) -> torch.Tensor:
    """The compiler cannot trace a class that is both ours and the user's, so it gets theirs."""
    # As it does itself for what it takes from an ordinary dict.
    internals.fix_sizes(_bare(tensor))
    if not isinstance(tensor, SubclassProxy) or tensor._bare.requires_grad:
        return tensor
    theirs: torch.Tensor = tensor._bare.clone().as_subclass(tensor._proxied_class)
    for name, value in tensor._attributes.items():
        if name not in OUR_ATTRIBUTES:
            setattr(theirs, name, value)
    return theirs


def _bare(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._bare if isinstance(tensor, SubclassProxy) else tensor


def _make_ordinary(table: MaterialisingDict, name: str, tensor: OffloadedTensor) -> torch.Tensor:
    assert tensor._weight.kept is not None
    ordinary = wrap_like(tensor, view_like(_bare(tensor), bytes_of(tensor._weight.kept)))
    if not swap_tensor(tensor, ordinary):
        table[name] = tensor = ordinary  # type: ignore[assignment]
    return tensor


def _open(weight: Weight, layer: LayerState) -> Materialisation:
    device, own_call = weight.model.device, this_thread.layers[-1:] == [layer]
    held = sum(each.size for each, real in this_thread.materialised.items() if real.lease)
    may_hold_ring = own_call and layer.is_leaf and 2 * held <= device.plan.ring_bytes
    lease = None
    if weight.tried and weight.segment.cached:
        lease = weight.try_lease(Access.ROWS)
    elif own_call and weight.tried and not may_hold_ring:
        lease = weight.try_lease(Access.IF_ROOM)
    holds = may_hold_ring or lease is not None
    lease = lease or weight.try_lease()
    # A graph cannot look at a copy, and one of a routed weight would have every expert.
    as_it_is = isinstance(lease, LockedCopy) or device.captures_this_stream()
    copy = not (weight.shared or (lease and holds and weight.tried and as_it_is))
    return Materialisation(weight, lease, hold=holds or not copy, copy=copy)


def _materialise(tensor: OffloadedTensor, layer: LayerState) -> bool:
    weight = tensor._weight
    real = this_thread.materialised.get(weight)
    if real and not real.in_call:  # the weight may have been edited since
        real.close()
        real = None
    if not real:
        make_room_for(weight)
        real = hold(weight.model.device, lambda _: _open(weight, layer))
    return real.attach(tensor)


@never_compiled
def _take(table: MaterialisingDict, name: str, tensor: OffloadedTensor) -> torch.Tensor:
    if (pair := substitution.pair) and pair[0] is tensor:
        return pair[1]
    weight, layer = tensor._weight, table.layer
    if weight.state is State.KEPT:
        return _make_ordinary(table, name, tensor)
    if weight.role is Role.PARAMETER or not weight.offloaded or internals.compile_context():
        return tensor
    # Libraries look at `layer.weight` all the time. But a layer that never runs may be fused.
    unasked = weight.role is Role.QUANTISED and this_thread.layers[-1:] != [layer]
    if unasked and (layer.has_run or not is_in_a_call(weight)):
        return tensor
    for inner in attached_to(tensor):
        if isinstance(inner.tensor, OffloadedTensor):
            _materialise(inner.tensor, layer)
    if _materialise(tensor, layer) or tensor.requires_grad:
        return tensor
    private = wrap_like(tensor, wrap(weight, _bare(tensor)))
    private.__dict__ = tensor.__dict__
    return private


@never_compiled
def _enter(module: nn.Module) -> frozenset[Materialisation] | None:
    table = internals.own_buffers(module)
    if not isinstance(table, MaterialisingDict):
        return None
    outer = frozenset(each for each in this_thread.materialised.values() if each.in_call)
    close_materialised(sparing=outer)
    this_thread.layers.append(table.layer)
    return outer


@never_compiled
def _leave(
    module: nn.Module, depth: int, outer: frozenset[Materialisation] | None, done: bool
) -> None:
    layers = this_thread.layers[depth:]
    del this_thread.layers[depth:]
    if outer is None:
        return
    used = [weight for weight, real in this_thread.materialised.items() if real not in outer]
    close_materialised(sparing=outer)
    for weight in used if done else ():
        weight.tried = True
    for layer in layers[:1]:
        layer.has_run = True
    for table in (vars(module)[name] for name in _DICTS):
        for name, tensor in list(table.items()):
            if isinstance(tensor, OffloadedTensor) and tensor._weight.state is State.KEPT:
                _make_ordinary(table, name, tensor)


def marking_calls(forward: Callable[..., Any]) -> Callable[..., Any]:
    @starts_no_graph
    def marked(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return forward(module, *args, **kwargs)
        depth, outer, done = len(this_thread.layers), None, False
        try:
            try:
                outer = _enter(module)
                result = forward(module, *args, **kwargs)
                done = True
                return result
            finally:
                _leave(module, depth, outer, done)
        except BaseException:  # an interrupt may have cut that short
            _leave(module, depth, outer, False)
            raise

    return marked


def are_needed(module: nn.Module) -> bool:
    return any(weight.role is not Role.PARAMETER for weight in weights_behind(own_tensors(module)))


def install(module: nn.Module) -> None:
    layer = LayerState(module)
    for name in _DICTS:
        table = vars(module)[name] = MaterialisingDict(vars(module)[name])
        table.layer = layer


def remove(attributes: dict[str, Any]) -> None:
    for name in _DICTS:
        if isinstance(attributes.get(name), MaterialisingDict):
            attributes[name] = dict(attributes[name])
