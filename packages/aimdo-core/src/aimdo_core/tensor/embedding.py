"""Looks rows up in an embedding table that has no room on the device, by sending only those."""

from typing import Any

import torch

from aimdo_core.weights.leasing import no_room_in_a_graph, run_if_room
from aimdo_core.weights.materialising import materialisation_of

from .offloaded import OffloadedTensor, plain_at

# A table that is also read whole is fetched for a lookup of more than this share of its rows.
MOST_ROWS = 1 / 8


def _serves(table: OffloadedTensor, indices: torch.Tensor) -> bool:
    weight = table._weight
    return (
        type(indices) is torch.Tensor
        and indices.device == table.device
        and indices.dtype in (torch.int32, torch.int64)
        and not indices.is_nested
        and not (weight.packed or weight.shared or materialisation_of(weight))
        and table.dim() == 2
        and table.is_contiguous()
        and (weight.segment.is_embedding or indices.numel() <= MOST_ROWS * len(table))
    )


def _rows_on_host(table: OffloadedTensor, rows: torch.Tensor) -> torch.Tensor:
    if not 0 <= int(rows[0]) <= int(rows[-1]) < len(table):
        raise IndexError(f"index out of range in {table._weight.name!r}, of {len(table)} rows")
    row_bytes = table.shape[1] * table.element_size()
    offsets = rows.long() * row_bytes + int(table.storage_offset()) * table.element_size()
    return table._weight.source.read_rows(offsets.tolist(), row_bytes).view(table.dtype)


def look_up(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    table, indices, *_ = args
    if not _serves(table, indices):
        return NotImplemented
    weight, model = table._weight, table._weight.model
    found = run_if_room(weight, lambda at: torch.embedding(plain_at(table, at).detach(), indices))
    if found is not None:
        return found
    if model.device.captures_this_stream():
        raise no_room_in_a_graph([weight])
    if not indices.numel():
        return indices.new_empty((*indices.shape, table.shape[1]), dtype=table.dtype)
    rows, places = indices.cpu().unique(return_inverse=True)
    values = _rows_on_host(table, rows)
    model.count_bypass(values.nbytes)
    return torch.embedding(values.to(table.device), places.to(table.device))
