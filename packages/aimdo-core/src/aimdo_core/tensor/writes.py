"""An operator writes on the device, for the same bits.

It writes in place if the weight is resident, or if most of it has to cross the bus in any case.
Otherwise only the bytes concerned go there and back: the view's, or the rows that an index names.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from aimdo_core.base.interrupts import holding
from aimdo_core.base.sizes import round_down
from aimdo_core.engine.layout import ALIGNMENT
from aimdo_core.torch_compat.arguments import tensors_in
from aimdo_core.torch_compat.plain_tensors import (
    bytes_of,
    elements_spanned,
    same_bytes,
    span_of,
)
from aimdo_core.weights.leasing import Leases
from aimdo_core.weights.weight import Weight
from aimdo_core.weights.writing import fit_together, may_be_written_in_place, run_writing

from .offloaded import OffloadedTensor, weights_viewed_by
from .operators import Window, window_on

Span = tuple[int, int]
# As the core notes what is stale.
MOST_PARTS = 1024
# With more than this share of the rows, gathering them on the host saves nothing.
MOST_ROWS = 1 / 4

_aten = torch.ops.aten
_BY_LISTS = (_aten.index_put_, _aten._index_put_impl_)
_BY_DIMENSION = (_aten.index_copy_, _aten.index_add_, _aten.index_fill_, _aten.index_reduce_)


def _joined(spans: Iterable[Span], gap: int) -> list[Span]:
    joined: list[Span] = []
    for begin, end in spans:
        if joined and begin - joined[-1][1] <= gap:
            joined[-1] = joined[-1][0], end
        else:
            joined.append((begin, end))
    return joined


def _row_indices(func: Any, args: Any) -> torch.Tensor | None:
    if func.overloadpacket in _BY_LISTS:
        index = args[1][0] if args[1] else None
    elif func.overloadpacket in _BY_DIMENSION and args[1] in (0, -args[0].dim()):
        index = args[2]
    else:
        return None
    if type(index) is not torch.Tensor or index.dtype not in (torch.int32, torch.int64):
        return None
    return index if index.numel() and not index.is_nested else None


def _is_written_at_home(weight: Weight) -> bool:
    slot = weight.segment.slot
    return bool(slot and slot.is_resident() and may_be_written_in_place(weight))


def write_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs it on just the rows that its index names, if those are few."""
    tensor = args[0]
    if not tensor.dim() or (index := _row_indices(func, args)) is None:
        return NotImplemented
    weight, size = tensor._weight, tensor.element_size()
    row_elements = elements_spanned(tensor.shape[1:], tensor.stride()[1:])
    others = tensors_in((args[1:], kwargs), OffloadedTensor)
    is_plain = 0 < row_elements <= tensor.stride(0) and not (tensor.is_neg() or tensor.is_conj())
    if not is_plain or _is_written_at_home(weight):
        return NotImplemented
    if any(other._weight is weight for other in others):
        return NotImplemented
    weight.refuse_capture("write to")
    numbers = index.cpu().long()
    if func.overloadpacket in (*_BY_LISTS, _aten.index_fill_):
        numbers = numbers + len(tensor) * (numbers < 0)
    rows, places = numbers.unique(return_inverse=True)  # type: ignore[no-untyped-call]
    if not 0 <= rows[0] <= rows[-1] < len(tensor) or len(rows) > MOST_ROWS * len(tensor):
        return NotImplemented
    first, step = int(tensor.storage_offset()) * size, tensor.stride(0) * size
    starts, row_bytes = (first + rows * step).tolist(), row_elements * size
    given = list(args)
    if func.overloadpacket in _BY_LISTS:
        given[1] = [places.to(index), *args[1][1:]]
    else:
        given[2] = places.to(index)
    with weight.write_lock:
        if weight.shared:
            return NotImplemented
        values = weight.load().read_rows(starts, row_bytes).to(tensor.device)
        weight.model.count_bypass(values.nbytes)
        geometry = (len(rows), *tensor.shape[1:]), (row_elements, *tensor.stride()[1:])
        func(values.view(tensor.dtype).as_strided(*geometry), *given[1:], **kwargs)
        written = values.cpu()

        def change(host: torch.Tensor) -> None:
            host.as_strided((len(tensor), row_bytes), (step, 1), first)[rows] = written

        spans = ((start, start + row_bytes) for start in starts)
        weight.write(change, *_joined(spans, weight.size // MOST_PARTS))
    return tensor


def _span_of(weight: Weight, tensors: list[OffloadedTensor]) -> Span:
    spans = [span_of(tensor) for tensor in tensors if tensor._weight is weight and tensor.numel()]
    return min((span[0] for span in spans), default=0), max((span[1] for span in spans), default=0)


def _writes_in_place(weight: Weight, tensors: list[OffloadedTensor]) -> bool:
    begin, end = _span_of(weight, tensors)
    is_most = 2 * (end - begin) > weight.size and not weight.segment.is_embedding
    return may_be_written_in_place(weight) if is_most else _is_written_at_home(weight)


def write_back(weight: Weight, window: Window, spans: list[Span]) -> None:
    values = bytes_of(window.storage)

    def change(host: torch.Tensor) -> None:
        for begin, end in spans:
            host[begin:end].copy_(values[begin - window.origin : end - window.origin])

    if any(begin < end for begin, end in spans):
        weight.write(change, *spans)


def copies_of(windows: dict[Weight, Window], weights: Iterable[Weight]) -> dict[Weight, Window]:
    """For an operator that may write without saying so. A graph could not look at them."""
    weights = [each for each in weights if not (each.shared or each.model.device.is_capturing())]
    return {
        each: Window(bytes_of(windows[each].storage).clone().untyped_storage()) for each in weights
    }


def differ(first: Window, second: Window) -> bool:
    return not same_bytes(bytes_of(first.storage), bytes_of(second.storage))


def write(
    call: Callable[[dict[Weight, Window]], Any],
    ours: list[OffloadedTensor],
    changed: list[OffloadedTensor],
    *,
    may_lease: bool,
) -> Any:
    weights = sorted(weights_viewed_by(changed), key=id)

    def in_place(leases: Leases) -> Any:
        return call({weight: window_on(weight, lease) for weight, lease in leases.items()})

    def run() -> Any:
        read = [weight for weight in weights_viewed_by(ours) if weight not in weights]
        has_room = may_lease and fit_together(weights + read)
        if has_room and all(_writes_in_place(weight, changed) for weight in weights):
            result = run_writing(weights, read, in_place)
            if result is not NotImplemented:
                return result
        windows, copied = {}, []
        for weight in weights:
            if weight.shared:
                windows[weight] = Window(weight.shared.storage)
                continue
            weight.refuse_capture("write to")
            begin, end = _span_of(weight, ours)
            origin = round_down(begin, ALIGNMENT)
            windows[weight] = Window(weight.temporary_copy(origin, end), origin)
            copied.append(weight)
        result = call(windows)
        for weight in copied:
            write_back(weight, windows[weight], [_span_of(weight, changed)])
        return result

    return holding([weight.write_lock for weight in weights], run)
