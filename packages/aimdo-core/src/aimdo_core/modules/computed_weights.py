"""The weights that torch's older `weight_norm`, `spectral_norm` and pruning compute in a hook.

Each is left on its layer as a plain tensor, so together they would hold the whole model on the
device. Once one has served, a deferred tensor takes its place, and computes the same if it is read.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from aimdo_core.base.interrupts import then_always
from aimdo_core.base.patching import Patch
from aimdo_core.sources.ram import Ram
from aimdo_core.sources.source import Source
from aimdo_core.tensor.deferred import Deferred, Recipe, bytes_like
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import may_be_compiled, starts_no_graph
from aimdo_core.torch_compat.plain_tensors import geometry_of, view_like

from .spans import MIN_WEIGHT_BYTES

Snapshot = Callable[[], torch.Tensor]


class _Kind(NamedTuple):
    name_of: Callable[[Any], str]
    suffixes: tuple[str, ...]  # of the tensors that it is computed from
    compute: Callable[[Any, Any], torch.Tensor]


_KINDS = {
    "weight_norm:WeightNorm": _Kind(
        lambda hook: hook.name, ("g", "v"), lambda hook, layer: hook.compute_weight(layer)
    ),
    "spectral_norm:SpectralNorm": _Kind(
        lambda hook: hook.name,
        ("orig", "u", "v"),
        lambda hook, layer: hook.compute_weight(layer, do_power_iteration=False),
    ),
    "prune:BasePruningMethod": _Kind(
        internals.pruned_name_of, ("orig", "mask"), lambda hook, layer: hook.apply_mask(layer)
    ),
}


class _InUse(NamedTuple):
    layer: weakref.ref[nn.Module]
    name: str
    weight: weakref.ref[torch.Tensor]
    recipe: Recipe


class _Thread(threading.local):
    in_use: _InUse | None = None


_thread = _Thread()


def release_computed() -> None:
    """The last that this thread computed, unless that has been replaced or written to."""
    last, _thread.in_use = _thread.in_use, None
    if not last or (layer := last.layer()) is None or (weight := last.weight()) is None:
        return
    is_in_place = vars(layer).get(last.name) is weight
    if is_in_place and internals.is_copy_on_write(weight):
        vars(layer)[last.name] = Deferred.of(last.recipe, weight)


def make_ordinary(layer: nn.Module) -> None:
    """On the CPU, where the layer is going."""
    release_computed()
    for name, value in vars(layer).items():
        if isinstance(value, Deferred):
            vars(layer)[name] = value.plain().cpu()


def _upload(source: Source, geometry: torch.Tensor, device: torch.device) -> torch.Tensor:
    return view_like(geometry, source.read().to(device, copy=True))


def _may_be_kept_as_it_is(tensor: Any) -> bool:
    if type(tensor) is not OffloadedTensor:
        return is_dense(tensor) and tensor.nbytes < MIN_WEIGHT_BYTES
    return not tensor._weight.is_exposed


def _snapshot(tensor: Any) -> Snapshot:
    """Of its values now."""
    if type(tensor) is not OffloadedTensor:
        values: torch.Tensor = tensor.detach().clone()
        return lambda: values
    weight = tensor._weight
    source = weight.source.original
    if isinstance(source, Ram):
        source.private = False  # so that a write goes to a copy
    return partial(_upload, source, geometry_of(tensor, weight.size), tensor.device)


def _set_autocast(kind: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(kind, enabled)
    torch.set_autocast_dtype(kind, dtype)


def _autocast_now(kind: str) -> Callable[[], None]:
    """What brings it back."""
    return partial(
        _set_autocast, kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    )


def _recipe(
    compute: Callable[[Any], torch.Tensor], inputs: dict[str, Any], weight: torch.Tensor
) -> Recipe:
    snapshots = {name: _snapshot(tensor) for name, tensor in inputs.items()}
    size, kind = weight.untyped_storage().nbytes(), weight.device.type
    geometry, as_then = geometry_of(weight, size), _autocast_now(kind)

    def again() -> torch.Tensor:
        as_then()
        return compute(SimpleNamespace(**{name: take() for name, take in snapshots.items()}))

    def make(begin: int, end: int) -> torch.Tensor:
        with internals.inference_mode(False):
            return bytes_like(geometry, then_always(again, _autocast_now(kind)))[begin:end]

    return Recipe(size, weight.device, make)


def _note(kind: _Kind, hook: Any, layer: nn.Module) -> None:
    name, tables = (
        kind.name_of(hook),
        internals.own_parameters(layer) | internals.own_buffers(layer),
    )
    inputs = {(key := f"{name}_{suffix}"): tables.get(key) for suffix in kind.suffixes}
    offloaded = [each for each in inputs.values() if type(each) is OffloadedTensor]
    weight = vars(layer).get(name)
    # Autograd holds one that needs gradients, and an RNN or a graph keeps its address.
    if not offloaded or type(weight) is not torch.Tensor or weight.requires_grad:
        return
    if isinstance(layer, nn.RNNBase) or offloaded[0]._weight.model.device.is_capturing():
        return
    if internals.transform_is_on() or internals.dispatch_mode_count():
        return
    if all(map(_may_be_kept_as_it_is, inputs.values())):
        recipe = _recipe(partial(kind.compute, hook), inputs, weight)
        # It shows any write, even one through `.data` or a pointer.
        with internals.without_python_dispatch():
            weight = vars(layer)[name] = internals.lazy_clone(weight)
        _thread.in_use = _InUse(weakref.ref(layer), name, weakref.ref(weight), recipe)


@starts_no_graph
def _call_hook(kind: _Kind, stock: Any, hook: Any, layer: nn.Module, inputs: Any) -> None:
    if may_be_compiled():
        stock(hook, layer, inputs)
        return
    release_computed()
    stock(hook, layer, inputs)
    _note(kind, hook, layer)


PATCHES = tuple(
    Patch(f"torch.nn.utils.{name}.__call__", partial(_call_hook, kind))
    for name, kind in _KINDS.items()
)
