"""Runs one operator on offloaded tensors: a view stays lazy, a read leases, a write goes home."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from aimdo_core.base.errors import UsageError
from aimdo_core.engine.lease import release_all
from aimdo_core.engine.leasing import abandon_operation, lease_all
from aimdo_core.engine.weight import Weight
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import storage_identity
from aimdo_core.torch_compat.plain_tensors import (
    bytes_of,
    geometry_of,
    storage_at,
    tensor_like,
    view_like,
)

from . import embedding, offloaded
from .fetch import fetched

aten = torch.ops.aten
_as_called: Any = torch.overrides.enable_reentrant_dispatch


@dataclass(frozen=True)
class _Traits:
    composite: bool
    view: bool
    reshapes_in_place: bool
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes


@functools.cache
def _traits(func: Any) -> _Traits:
    return _Traits(
        composite=internals.can_decompose(func) and func.namespace != "prim",
        view=func.is_view,
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        written=tuple(
            (position, argument.name)
            for position, argument in enumerate(internals.schema_of(func).arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
    )


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """Operators nest tensors only in lists, and torch's general pytree walk is much slower."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_map(change, item) for item in value])
    if type(value) is dict:
        return {name: _map(change, item) for name, item in value.items()}
    return value


def _ours_in(value: Any) -> list[offloaded.OffloadedTensor]:
    tensors: list[torch.Tensor] = []
    _map(tensors.append, value)
    return [tensor for tensor in tensors if isinstance(tensor, offloaded.OffloadedTensor)]


def _weights_of(tensors: list[offloaded.OffloadedTensor]) -> list[Weight]:
    return list(dict.fromkeys(tensor._weight for tensor in tensors))


def _is_static(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return _is_static([*value.shape, *value.stride(), value.storage_offset()])
    if isinstance(value, (list, tuple)):
        return all(map(_is_static, value))
    return not isinstance(value, torch.SymInt)


def _trace(func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any], writes: bool) -> Any:
    if writes:  # this breaks the graph, and the operator then runs as it would without compiling
        raise internals.UnsupportedOperator(func)
    # A view stays lazy, so that a graph does not save a fetched copy for its backward pass.
    if not (traits.view and isinstance(args[0], offloaded.OffloadedTensor) and _is_static(args)):

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            return fetched(tensor) if isinstance(tensor, offloaded.OffloadedTensor) else tensor

        return func(*_map(fetch, args), **_map(fetch, kwargs))

    tensor, *rest = args
    with internals.without_dispatch_modes():
        views = func(geometry_of(tensor, 1 << 48), *rest, **kwargs)

    def rewrap(view: torch.Tensor) -> Any:
        context = (view.dtype, tensor.device, view.storage_offset())
        inner = {"_handle": tensor._handle}
        return tensor.__tensor_unflatten__(inner, context, view.shape, view.stride())

    return internals.correct_aliasing(func, args, kwargs, _map(rewrap, views))


@never_compiled
def _torch_dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return _run(func, types, args, kwargs or {})


offloaded.OffloadedTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]


def _run(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    traits = _traits(func)
    # Under inference_mode these arrive whole, and `to` or `reshape` may or may not be a view.
    if traits.composite and (traits.view or traits.written):
        return func.decompose(*args, **kwargs)
    ours = _ours_in((args, kwargs))
    changed = _ours_in(
        [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
    )
    if ours[0]._traced_handle is not None:
        return _trace(func, traits, args, kwargs, bool(changed))
    if args and isinstance(args[0], offloaded.OffloadedTensor):
        result = _without_upload(func, traits, args, kwargs)
        if result is not NotImplemented:
            return result

    weights, written = _weights_of(ours), _weights_of(changed)
    # `set_` keeps the tensor that it is given beyond any lease, and another subclass's code might.
    kept = traits.reshapes_in_place or any(
        not issubclass(kind, offloaded.OffloadedTensor) for kind in types
    )
    for weight in weights:
        if weight.model.editing and not written:
            weight.model.note_read_while_editing()
    to_lease = [w for w in weights if not (kept or w in written or w.model.editing)]
    for weight in to_lease:
        if weight.segment.looked_up:
            weight.model.note_whole_use(weight.segment)
    try:
        leases = lease_all(to_lease, weights[0].model.device.library.aimdo_weight_acquire)
        storages = {
            weight: storage_at(
                leases[weight].address, weight.size, weight.model.device.torch_device
            )
            if weight in leases
            else weight.temporary_copy()
            for weight in weights
        }
        result = _call(func, traits, args, kwargs, storages)
        release_all(leases.values())
    except BaseException:
        for weight in to_lease:
            abandon_operation(weight.model.device)
        raise

    for weight in written:
        _write_back(weight, storages[weight])
    for weight in leases:
        if weight.model.learning:
            weight.note_work(_rows(weight, args, result))
    return result


def _without_upload(func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operators that the host copy can serve."""
    tensor, *rest = args
    weight = tensor._weight
    if func is aten.record_stream.default:
        return None
    if traits.reshapes_in_place:
        raise UsageError(
            f"{func} would change the shape or storage of the offloaded {weight.name!r} in place: "
            "assign the result to its .data instead"
        )
    if traits.view:
        views = func(geometry_of(tensor, weight.size), *rest, **kwargs)
        return _map(lambda view: offloaded.wrap(weight, view), views)
    if func is aten.embedding.default and embedding.serves(tensor, rest[0]):
        return embedding.look_up(tensor, rest[0])
    if func is internals.TO_COPY:
        to_host = kwargs.get("device") == torch.device("cpu") != tensor.device
        if to_host and kwargs.get("dtype") in (None, tensor.dtype):
            return func(weight.host_view(tensor), **kwargs)
    if func is aten.copy_.default and offloaded.is_dense(rest[0]) and rest[0].dtype == tensor.dtype:
        weight.write(lambda host: view_like(tensor, host).copy_(rest[0]))
        return tensor
    return NotImplemented


def _call(
    func: Any,
    traits: _Traits,
    args: Any,
    kwargs: dict[str, Any],
    storages: dict[Weight, torch.UntypedStorage],
) -> Any:
    originals: dict[int, torch.Tensor] = {}
    plains: dict[int, torch.Tensor] = {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, offloaded.OffloadedTensor):
            return tensor
        if id(tensor) not in plains:
            plains[id(tensor)] = plain = tensor_like(tensor, storages[tensor._weight])
            originals[id(plain)] = tensor
        return plains[id(tensor)]

    def rewrap(output: torch.Tensor) -> torch.Tensor:
        """Some operators return their input or a view of it without declaring that they do."""
        if id(output) in originals:
            return originals[id(output)]
        if traits.written or output.is_nested:
            return output
        if output.layout != torch.strided:
            return output.clone()  # a sparse tensor keeps the values that it was made from
        if type(output) is torch.Tensor:
            for weight, storage in storages.items():
                if storage_identity(output.untyped_storage()) == storage_identity(storage):
                    return offloaded.wrap(weight, output)
        return output

    # The parts of a whole operator must see autocast and views as they would with plain tensors.
    whole = traits.composite and torch.is_inference_mode_enabled()
    with _as_called() if whole else _inner_autocast(func, next(iter(storages.values())).device):
        result = func(*_map(unwrap, args), **_map(unwrap, kwargs))
    return _map(rewrap, result)


@functools.cache
def _autocast_key(func: Any, device_type: str) -> Any:
    """None if autocast has a rule for the operator, and so keeps out of its parts."""
    key = getattr(internals.DispatchKey, f"Autocast{device_type.upper()}")
    return None if func.has_kernel_for_dispatch_key(key) else key


def _inner_autocast(func: Any, device: torch.device) -> Any:
    """Dispatch turns autocast off, but a fused operator calls others that would see it."""
    key = _autocast_key(func, device.type)
    with _as_called():
        enabled = key is not None and torch.is_autocast_enabled(device.type)
    return internals.excluding_dispatch_key(key, False) if enabled else nullcontext()


def _write_back(weight: Weight, storage: torch.UntypedStorage) -> None:
    weight.write(lambda host: host.copy_(bytes_of(storage)))


def _rows(weight: Weight, args: Any, result: Any) -> int:
    """About how many vectors a product applied the weight to; few for any other operator."""
    operands = [
        arg
        for arg in args
        if isinstance(arg, torch.Tensor) and not isinstance(arg, offloaded.OffloadedTensor)
    ]
    output = result[0] if isinstance(result, tuple) and result else result
    if not operands or not isinstance(output, torch.Tensor) or output.is_nested:
        return 1
    # (rows x in) * (rows x out) / (in x out)
    inputs = max(operand.numel() for operand in operands)
    return int((inputs * output.numel() * output.element_size() / weight.size) ** 0.5)
