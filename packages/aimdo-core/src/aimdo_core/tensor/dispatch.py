"""Runs one operator on offloaded tensors: a view stays lazy, a read leases, a write goes home."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch

from aimdo_core.spilling.interception import Observer
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import storage_identity
from aimdo_core.torch_compat.plain_tensors import (
    geometry_of,
    other_holders,
    tensor_like,
)
from aimdo_core.weights.leasing import Leases, run_leased
from aimdo_core.weights.materialising import is_in_a_call, materialisation_of
from aimdo_core.weights.weight import Role, Weight

from . import reshaping, slices, writes
from .fetch import fetched
from .geometry import shared_geometry
from .host_view import HostView
from .offloaded import (
    OffloadedTensor,
    plain_at,
    reshaping_refused,
    weights_viewed_by,
    wrap,
    wrap_as,
)
from .operators import Window, one_place_at_a_time, window_on
from .subclasses import SubclassProxy, as_class_being_made
from .traits import Traits, traits_of
from .views import view_of

aten = torch.ops.aten
_AS_IT_IS = nullcontext()
_ALIASES = (aten.detach.default, aten.alias.default)


class _Thread(threading.local):
    observer: Observer | None = None


this_thread = _Thread()


def note_whole_uses(weights: list[Weight]) -> None:
    for weight in weights:
        if weight.segment.is_embedding:
            weight.model.note_whole_use(weight.segment)


def _is_static(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return _is_static([*value.shape, *value.stride(), value.storage_offset()])
    if isinstance(value, (list, tuple)):
        return all(map(_is_static, value))
    return not isinstance(value, torch.SymInt)


def _trace(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any], changes: bool) -> Any:
    if changes:  # this breaks the graph, and the operator then runs as it would without compiling
        raise internals.UnsupportedOperator(func)
    # A view stays lazy, so that a graph does not save a fetched copy for its backward pass.
    if not (traits.view and isinstance(args[0], OffloadedTensor) and _is_static(args)):

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            return fetched(tensor) if isinstance(tensor, OffloadedTensor) else tensor

        return func(*map_tensors(fetch, args), **map_tensors(fetch, kwargs))

    tensor, *rest = args
    with internals.without_tracing_modes():
        views = func(geometry_of(tensor, 1 << 48), *rest, **kwargs)

    def rewrap(view: torch.Tensor) -> Any:
        context = (view.dtype, tensor.device, view.storage_offset())
        inner = {"_handle": tensor._handle}
        return tensor.__tensor_unflatten__(inner, context, view.shape, view.stride())

    return internals.correct_aliasing(func, args, kwargs, map_tensors(rewrap, views))


@never_compiled
def _torch_dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if len(types) > 1 or cls is not OffloadedTensor:
        result = _run_without_proxies(func, types, args, kwargs or {})
    else:
        result = _run(func, types, args, kwargs or {})
    if observer := this_thread.observer:
        observer(func, args, kwargs or {}, result)
    return result


def _run_without_proxies(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wrapped: dict[int, torch.Tensor] = {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, SubclassProxy):
            return tensor
        wrapped[id(tensor._bare)] = tensor
        with internals.without_subclass_functions():
            tensor._bare.requires_grad = tensor.requires_grad
        return tensor._bare

    result = _run(func, types, map_tensors(unwrap, args), map_tensors(unwrap, kwargs))
    if traits_of(func).reshapes_in_place and isinstance(args[0], SubclassProxy):
        args[0]._point_at(args[0]._bare)
    return map_tensors(lambda tensor: wrapped.get(id(tensor), tensor), result)


OffloadedTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
# Or optimisers would pick other kernels than for the plain model.
for _types in internals.FOREACH_TYPES:
    _types.append(OffloadedTensor)


def _run(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if HostView in types:
        return NotImplemented  # it comes back here with plain tensors in their place
    traits = traits_of(func)
    if traits.needs_decomposing:
        return func.decompose(*args, **kwargs)
    if traits.slicing:
        slices.note_stack(traits.slicing, args)
        if len(types) == 1:
            result = slices.take_listed(func, traits.slicing, args, kwargs)
            if result is not NotImplemented:
                return result
    if traits.view:
        tensor = args[0]
        if isinstance(tensor, OffloadedTensor) and tensor._traced_handle is None:
            if func in _ALIASES:
                return as_class_being_made(wrap_as(tensor._weight, shared_geometry(tensor)))
            return view_of(func, tensor, args[1:], kwargs)
    elif traits.just_reads and len(types) == 1:
        result = _read_one(func, traits, args, kwargs)
        if result is not NotImplemented:
            return result
    ours = tensors_in((args, kwargs), OffloadedTensor)
    changed = tensors_in(traits.written_arguments(args, kwargs), OffloadedTensor)
    if ours[0]._traced_handle is not None:
        return _trace(func, traits, args, kwargs, bool(changed))
    for weight in weights_viewed_by(ours if traits.communicates else changed):
        before_write(weight)
    if traits.handler and args and isinstance(args[0], OffloadedTensor):
        result = traits.handler(func, args, kwargs)
        if result is not NotImplemented:
            return result

    if traits.multi_tensor and isinstance(args[0], list) and len(args[0]) > 1:
        return one_place_at_a_time(func, args, kwargs)
    if traits.communicates:
        windows = {weight: Window(weight.hand_over()) for weight in weights_viewed_by(ours)}
        return _call(func, traits, args, kwargs, windows)
    # `set_` keeps the tensor that it is given beyond any lease, and another subclass's code might.
    kept = traits.reshapes_in_place or any(not issubclass(kind, OffloadedTensor) for kind in types)
    call = partial(_call_on_leases, func, traits, args, kwargs, weights_viewed_by(ours), kept)
    if changed:
        may_resize = bool(tensors_in(kwargs, OffloadedTensor))  # as `out=` may
        may_lease = not (kept or may_resize or traits.untrusted)
        return writes.write(call, ours, changed, may_lease=may_lease)
    return call({} if kept else slices.windows_on(func, traits.slicing, args, kwargs, ours))


def _read_one(func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The usual case, at a third of the cost: a dense result from one weight."""
    places = [at for at, each in enumerate(args) if type(each) is OffloadedTensor]
    if len(places) != 1:
        return NotImplemented
    tensor = args[places[0]]
    if tensor._traced_handle is not None or (kwargs and not _are_ordinary(kwargs, tensor.device)):
        return NotImplemented
    weight = tensor._weight
    if weight.segment.slices and slices.may_be_routed(weight):
        return NotImplemented
    if weight.segment.is_embedding:
        weight.model.note_whole_use(weight.segment)

    def call(leases: Leases) -> Any:
        if not leases:
            return NotImplemented
        given = list(args)
        given[places[0]] = plain = plain_at(tensor, leases[weight].address)
        with _as_with_plain_tensors(func, traits, plain.device):
            result = func(*given, **kwargs)
        if weight.model.segments.learning:
            note_work(leases, args, result)
        if _is_apart(result, plain):
            return result
        windows = {weight: Window(plain.untyped_storage())}
        return map_tensors(partial(_rewrap, traits, {id(plain): tensor}, windows), result)

    return run_leased([weight], call, for_dispatch=True)


def _are_ordinary(kwargs: dict[str, Any], device: torch.device) -> bool:
    has_tensors = any(isinstance(each, torch.Tensor) for each in kwargs.values())
    return not has_tensors and kwargs.get("device") in (None, device)


def _is_apart(result: Any, plain: torch.Tensor) -> bool:
    is_dense = type(result) is torch.Tensor and result.layout is torch.strided
    return is_dense and not (result.is_nested or internals.is_alias_of(result, plain))


def before_write(weight: Weight) -> None:
    """A buffer that its model writes to is a cache or a running figure, and stays on the device."""
    weight.settle()
    if weight.shared:
        return
    real = materialisation_of(weight)
    if weight.role is not Role.BUFFER or not is_in_a_call(weight):
        if real:
            real.close()
    elif real and real.in_call:
        real.keep()
    else:
        weight.keep_on_device(weight.temporary_copy())


def _call_on_leases(
    func: Any,
    traits: Traits,
    args: Any,
    kwargs: dict[str, Any],
    weights: list[Weight],
    kept: bool,
    given: dict[Weight, Window],
) -> Any:
    read = [weight for weight in weights if weight not in given]
    to_lease = [] if kept else read
    note_whole_uses(to_lease)

    def call(leases: Leases) -> tuple[Any, dict[Weight, Window]]:
        windows = {weight: window_on(weight, leases.get(weight)) for weight in read} | given
        copies = writes.copies_of(windows, leases) if traits.untrusted else {}
        result = _call(func, traits, args, kwargs, windows | copies)
        changed = {w: copy for w, copy in copies.items() if writes.differ(copy, windows[w])}
        for weight in leases if func.namespace != "aten" else ():
            _copy_if_kept(windows[weight].storage)
        note_work(leases, args, result)
        return result, changed

    result, changed = run_leased(to_lease, call, for_dispatch=True)
    for weight, window in changed.items():
        before_write(weight)
        writes.write_back(weight, window, [(0, weight.size)])
    return result


def _copy_if_kept(storage: torch.UntypedStorage) -> None:
    """An extension may keep its argument, whose memory is about to be reused or unmapped."""
    if internals.swap_storage_memory and other_holders(storage):
        internals.swap_storage_memory(storage, storage.clone())  # type: ignore[no-untyped-call]


def _call(
    func: Any,
    traits: Traits,
    args: Any,
    kwargs: dict[str, Any],
    windows: dict[Weight, Window],
) -> Any:
    originals: dict[int, OffloadedTensor] = {}
    plains: dict[int, torch.Tensor] = {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, OffloadedTensor):
            return tensor
        if id(tensor) not in plains:
            plains[id(tensor)] = plain = tensor_like(tensor, *windows[tensor._weight])
            originals[id(plain)] = tensor
        return plains[id(tensor)]

    with _as_with_plain_tensors(func, traits, next(iter(windows.values())).storage.device):
        result = func(*map_tensors(unwrap, args), **map_tensors(unwrap, kwargs))
    for plain in plains.values() if traits.written else ():
        tensor = originals[id(plain)]
        if plain.shape != tensor.shape:  # as `out=` may do
            if tensor._weight.role is not Role.BUFFER:
                raise reshaping_refused(func, tensor)
            reshaping.take_memory(tensor, plain.detach())
    return map_tensors(partial(_rewrap, traits, originals, windows), result)


def _rewrap(
    traits: Traits,
    originals: dict[int, OffloadedTensor],
    windows: dict[Weight, Window],
    output: torch.Tensor,
) -> torch.Tensor:
    """Some operators return their input or a view of it without declaring that they do."""
    if id(output) in originals:
        return originals[id(output)]
    if traits.written or output.is_nested:
        return output
    if output.layout != torch.strided:
        return output.clone()  # a sparse tensor keeps the values that it was made from
    if type(output) is torch.Tensor:
        for weight, (storage, origin) in windows.items():
            if storage_identity(output.untyped_storage()) == storage_identity(storage):
                offset = int(output.storage_offset()) + origin // output.element_size()
                return wrap(weight, output, offset)
    return output


@cache
def _autocast_key(func: Any, device: torch.device) -> Any:
    """None if autocast has a rule for the operator, and so keeps out of its parts."""
    key = getattr(internals.DispatchKey, f"Autocast{device.type.upper()}")
    return None if func.has_kernel_for_dispatch_key(key) else key


def _as_with_plain_tensors(func: Any, traits: Traits, device: torch.device) -> Any:
    """Dispatch turns autocast and the tracking of views off, but an operator that arrives whole,
    or a fused one, calls others that would see them."""
    if traits.composite and torch.is_inference_mode_enabled():
        return internals.as_called()
    if (key := _autocast_key(func, device)) is not None:
        with internals.as_called():
            enabled = torch.is_autocast_enabled(device.type)
        if enabled:
            return internals.excluding_dispatch_key(key, False)
    return _AS_IT_IS


def note_work(weights: Iterable[Weight], args: Any, result: Any) -> None:
    """About how many vectors a product applied each to, given that its input and its output are
    its largest plain tensors. Any other operator comes to few."""
    for weight in weights:
        if not weight.model.segments.learning or weight.segment.is_embedding:
            continue
        tensors = {id(each): each for each in tensors_in((args, result), torch.Tensor)}.values()
        plain = (each for each in tensors if not isinstance(each, OffloadedTensor))
        sizes = [(1, 1), (1, 1), *((each.numel(), each.element_size()) for each in plain)]
        (first, first_size), (second, second_size), *_ = sorted(sizes, reverse=True)
        # (rows x in) * (rows x out) / (in x out)
        rows = (first * second * max(first_size, second_size) / weight.size) ** 0.5
        weight.note_work(max(1, int(rows)))
