"""Looks rows up in an embedding table that has no room on the device, by sending only those."""

from __future__ import annotations

import torch

from aimdo_core.weights.leasing import abandon_operation, no_room_in_a_graph
from aimdo_core.weights.materialising import this_thread

from . import offloaded

# A table that is also read whole is fetched for a lookup of more than this share of its rows.
MOST_ROWS = 1 / 8


def serves(table: offloaded.OffloadedTensor, indices: torch.Tensor) -> bool:
    weight = table._weight
    return (
        type(indices) is torch.Tensor
        and indices.device == table.device
        and indices.dtype in (torch.int32, torch.int64)
        and not indices.is_nested
        and not (weight.packed or weight.shared or weight in this_thread.materialisations)
        and table.dim() == 2
        and table.is_contiguous()
        and (weight.segment.is_embedding or indices.numel() <= MOST_ROWS * len(table))
    )


def _rows_on_host(table: offloaded.OffloadedTensor, rows: torch.Tensor) -> torch.Tensor:
    if not 0 <= int(rows[0]) <= int(rows[-1]) < len(table):
        raise IndexError(f"index out of range in {table._weight.name!r}, of {len(table)} rows")
    row_bytes = table.shape[1] * table.element_size()
    offsets = rows.long() * row_bytes + int(table.storage_offset()) * table.element_size()
    return table._weight.source.read_rows(offsets.tolist(), row_bytes).view(table.dtype)


def look_up(table: offloaded.OffloadedTensor, indices: torch.Tensor) -> torch.Tensor:
    weight = table._weight
    model = weight.model
    try:
        acquire = model.device.library.aimdo_weight_acquire_if_room
        if lease := weight.try_lease(acquire):
            found = torch.embedding(offloaded.plain_at(table, lease.address).detach(), indices)
            lease.release()
            return found
    except BaseException:
        abandon_operation(model.device)
        raise
    if model.device.captures_this_stream():
        raise no_room_in_a_graph([weight])
    if not indices.numel():
        return indices.new_empty((*indices.shape, table.shape[1]), dtype=table.dtype)
    rows, places = indices.cpu().unique(return_inverse=True)  # type: ignore[no-untyped-call]
    values = _rows_on_host(table, rows)
    model.count_bypass(values.nbytes)
    return torch.embedding(values.to(table.device), places.to(table.device))
