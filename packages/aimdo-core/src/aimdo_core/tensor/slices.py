"""Recognises operators that read only some slices of a stacked weight, and brings just those."""

import math
from itertools import accumulate
from typing import Any

import torch

from aimdo_core.experts.cached_stack import CachedStack
from aimdo_core.experts.table import MOST_LISTED, slices_in
from aimdo_core.spilling.tracking import fixed_address
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import elements_spanned, span_of
from aimdo_core.weights.materialising import materialisation_of
from aimdo_core.weights.weight import PARAMETER, Weight

from .geometry import Slices, shared_geometry
from .offloaded import OffloadedTensor
from .operators import Slicing, Window, argument_at

# With this many vectors for each slice, as in a prompt, few slices go unread.
DENSE_USES_PER_SLICE = 16
_INDICES = (torch.int64, torch.int32)
_INDEX_SELECT = torch.ops.aten.index_select.default


def note_stack(slicing: Slicing, args: Any) -> None:
    """Some models keep their experts in one flat matrix, and view that as a stack."""
    tensor = args[slicing.stack]
    is_real = type(tensor) is OffloadedTensor and tensor._traced_handle is None
    if is_real and not (segment := tensor._weight.segment).slices:
        segment.slices = slices_in(tensor, segment.size)


@in_plain_mode
def route_for_compiled_code(tensor: OffloadedTensor) -> bool:
    """Which is going to index it. Returns whether it is routed."""
    return is_stack(tensor) and bool(tensor._weight.route(dense=False))


def may_be_routed(weight: Weight) -> bool:
    segment = weight.segment
    return bool(segment.slices and weight.model.experts.would_take(segment))


def is_stack(tensor: Any) -> bool:
    """Whether it is a view whose first index chooses the slice."""
    if type(tensor) is not OffloadedTensor or tensor._traced_handle is not None:
        return False
    weight = tensor._weight
    return may_be_routed(weight) and _slicing_of(tensor).number == weight.segment.slices


def _slicing_of(tensor: OffloadedTensor) -> Slices:
    if not (geometry := shared_geometry(tensor)).slices:
        count, shape = slices_in(tensor, tensor._weight.size), tensor.shape[1:]
        end = tensor.storage_offset() + elements_spanned(shape, tensor.stride()[1:])
        count = count if count and end <= tensor.stride(0) else 0
        is_whole = count and math.prod(shape) == tensor.stride(0) and tensor.is_contiguous()
        # Or torch would choose the result's strides, or resolve its signs.
        is_ambiguous = 1 in tensor.shape or tensor.is_neg() or tensor.is_conj()
        geometry.slices = Slices(count, shape if is_whole and not is_ambiguous else None)
    return geometry.slices


def is_indices(value: Any) -> bool:
    return type(value) is torch.Tensor and value.dtype in _INDICES and not value.is_nested


def _route(weight: Weight, *, dense: bool, index: int | None = None) -> CachedStack | None:
    cached = weight.route(dense=dense, index=index)
    if cached and weight.role is not PARAMETER and (real := materialisation_of(weight)):
        cached.is_read_in_place = not cached.source.unpack
        return None if real.in_call and real.is_on_device else cached
    return cached


def chooser_of(slicing: Slicing, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The indices of the slices that it reads, or the ends of their groups of vectors."""
    stack = args[slicing.stack]
    if not slicing.chooser or not is_stack(stack):
        return None
    chooser = argument_at(slicing.chooser, args, kwargs)
    if isinstance(chooser, (list, tuple)):
        chooser = chooser[0] if chooser else None
    if chooser is None or not is_indices(chooser):
        return None
    if slicing.grouped:
        fits = stack.dim() == 3 and args[0].dim() == 2 and chooser.shape == stack.shape[:1]
    else:
        fits = slicing.chooser[0] == 1 or args[1] in (0, -stack.dim())
    return chooser if fits and (chooser.is_cpu or chooser.device == stack.device) else None


def _checked(cached: CachedStack, indices: torch.Tensor, *, selects: bool) -> torch.Tensor:
    """As int32 from 0 up. The operator itself does it, so that bad ones fail as they always do."""
    numbers = cached.binding.numbers
    return numbers.index_select(0, indices) if selects else numbers[indices]


def take_listed(func: Any, slicing: Slicing, args: Any, kwargs: dict[str, Any]) -> Any:
    indices = None if slicing.grouped or kwargs else chooser_of(slicing, args, kwargs)
    if indices is None or (isinstance(args[1], (list, tuple)) and len(args[1]) > 1):
        return NotImplemented
    result = take(args[0], indices, selects=func is _INDEX_SELECT)
    return NotImplemented if result is None else result


def take(
    stack: OffloadedTensor, indices: torch.Tensor, *, selects: bool = False
) -> torch.Tensor | None:
    """`weight[ids]` for a few tokens, whose slices go straight to the result. Decoding is as fast
    as the host, so every attribute and call here shows in its tokens/s."""
    weight, geometry = stack._weight, stack._geometry or shared_geometry(stack)
    number, shape = geometry.slices or _slicing_of(stack)
    if not shape or number != weight.segment.slices or (dtype := indices.dtype) not in _INDICES:
        return None
    if indices.is_nested or not (0 < indices.numel() <= MOST_LISTED and indices.is_contiguous()):
        return None
    is_there = indices.device == geometry.device
    if not (is_there or indices.is_cpu) or not (cached := _route(weight, dense=False)):
        return None
    is_usual = is_there and dtype is torch.int64 and not selects
    if not (is_usual and cached.binding.cache.kernels.check_indices):
        indices = _checked(cached, indices, selects=selects)
    sizes = indices.shape
    result = indices.new_empty(sizes + shape, dtype=geometry.dtype)
    cached.fetch_listed(indices if len(sizes) == 1 else indices.view(-1), fixed_address(result))
    return result


def windows_on(
    func: Any,
    slicing: Slicing | None,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[OffloadedTensor],
) -> dict[Weight, Window]:
    """For each routed weight that the operator reads only in part."""
    windows: dict[Weight, Window] = {}
    for weight in dict.fromkeys(each._weight for each in tensors):
        if not may_be_routed(weight) or "as_strided" in func.__name__:
            continue
        views = [each for each in tensors if each._weight is weight]
        is_its_stack = slicing and len(views) == 1 and views[0] is args[slicing.stack]
        chooser = chooser_of(slicing, args, kwargs) if slicing and is_its_stack else None
        if slicing and chooser is not None:
            window = on_chosen(func, slicing, args, weight, chooser)
        else:
            window = _on_views(weight, views)
        windows |= {weight: window} if window else {}
    return windows


def on_chosen(
    func: Any, slicing: Slicing, args: Any, weight: Weight, chooser: torch.Tensor
) -> Window | None:
    count = weight.segment.slices
    uses = len(args[0]) if slicing.grouped else chooser.numel()
    dense = uses >= DENSE_USES_PER_SLICE * count
    if not (cached := _route(weight, dense=dense)):
        return None
    if not slicing.grouped:  # not bincount, which waits for the device
        slices = _checked(cached, chooser, selects=func is _INDEX_SELECT).reshape(-1)
        counts = slices.new_zeros(count).index_add_(0, slices, torch.ones_like(slices))
        chooser = counts.cumsum(0, dtype=torch.int32)
    ends = chooser.to(weight.model.device.torch_device, torch.int32).contiguous()
    return Window(cached.fetch_groups(ends, dense=dense))


def on_listed(
    weight: Weight, read: set[int], hints: list[torch.Tensor]
) -> tuple[set[int], Window | None]:
    """On those slices, and on any that the hints name. Gives them all. Waits for the device."""
    count, device = weight.segment.slices, weight.model.device
    counts = torch.zeros(count, dtype=torch.int64, device="cpu")
    for hint in hints:
        indices = hint.cpu().reshape(-1)
        counts += indices[(indices >= 0) & (indices < count)].bincount(minlength=count)
    uses = [max(each, index in read) for index, each in enumerate(counts.tolist())]
    dense = sum(uses) >= DENSE_USES_PER_SLICE * count
    if not (cached := _route(weight, dense=dense)):
        return set(), None
    ends = torch.tensor(list(accumulate(uses)), dtype=torch.int32, device=device.torch_device)
    listed = {index for index, each in enumerate(uses) if each}
    return listed, Window(cached.fetch_groups(ends, dense=dense))


def viewed_by(weight: Weight, view: torch.Tensor) -> range:
    (begin, end), size = span_of(view), weight.size // weight.segment.slices
    return range(begin // size, -(-end // size))


def _on_views(weight: Weight, views: list[OffloadedTensor]) -> Window | None:
    count, device = weight.segment.slices, weight.model.device
    size = weight.size // count
    spans = [viewed_by(weight, view) for view in views]
    read = {index for span in spans for index in span}
    if not all(view.numel() for view in views) or len(read) == count:
        return None
    if len(read) == 1:
        cached = _route(weight, dense=False, index=min(read))
        return Window(cached.fetch_one(min(read)), min(read) * size) if cached else None
    if not (cached := _route(weight, dense=False)):
        return None
    # Made on the device, since a graph cannot hold a copy from the host.
    counts = torch.zeros(count, dtype=torch.int32, device=device.torch_device)
    for span in spans:
        counts[span.start : span.stop].fill_(1)
    return Window(cached.fetch_groups(counts.cumsum(0, dtype=torch.int32), dense=False))
