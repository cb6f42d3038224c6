"""Looks rows up in an embedding table that has no room on the device, by sending only those."""

from functools import partial
from typing import Any

import torch

from aimdo_core.backend.native import Access
from aimdo_core.engine.lease import StoredLease
from aimdo_core.sources.derived import Derived
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.plain_tensors import bytes_at
from aimdo_core.weights.leasing import Leases, no_room_in_a_graph, run_leased
from aimdo_core.weights.materialising import materialisation_of

from .offloaded import OffloadedTensor, plain_at

# A table that is also read whole is fetched for a lookup of more than this share of its rows.
MOST_ROWS = 1 / 8


def _derives_by_rows(table: OffloadedTensor, source: Source) -> bool:
    is_whole = table.nbytes == source.size
    return isinstance(source, Derived) and is_whole and source.splits_into(len(table))


def _serves(table: OffloadedTensor, indices: torch.Tensor) -> bool:
    weight = table._weight
    return (
        type(indices) is torch.Tensor
        and indices.device == table.device
        and indices.dtype in (torch.int32, torch.int64)
        and not indices.is_nested
        and not (weight.shared or materialisation_of(weight))
        and table.dim() == 2
        and table.is_contiguous()
        and (not weight.packed or _derives_by_rows(table, weight.source))
        and (weight.segment.is_embedding or indices.numel() <= MOST_ROWS * len(table))
    )


def _rows_on_host(table: OffloadedTensor, rows: torch.Tensor) -> torch.Tensor:
    if not 0 <= int(rows[0]) <= int(rows[-1]) < len(table):
        raise IndexError(f"index out of range in {table._weight.name!r}, of {len(table)} rows")
    row_bytes = table.shape[1] * table.element_size()
    offsets = rows.long() * row_bytes + int(table.storage_offset()) * table.element_size()
    return table._weight.source.read_rows(offsets.tolist(), row_bytes).view(table.dtype)


def _rows_on_device(table: OffloadedTensor, indices: torch.Tensor, leases: Leases) -> Any:
    """None if it has no room."""
    if not (lease := leases.get(table._weight)):
        return None
    if not isinstance(lease, StoredLease):
        return torch.embedding(plain_at(table, lease.address).detach(), indices)
    if not isinstance(source := lease.source, Derived):
        return NotImplemented  # it has just been packed
    stored = bytes_at(lease.address, source.stored_bytes, table.device).view(len(table), -1)
    rows = indices.new_empty((*indices.shape, table.shape[1]), dtype=table.dtype)
    source.derive_into(torch.embedding(stored, indices).view(-1), rows.view(-1).view(torch.uint8))
    return rows


def look_up(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    table, indices, *_ = args
    if not _serves(table, indices):
        return NotImplemented
    weight, model = table._weight, table._weight.model
    found = run_leased([weight], partial(_rows_on_device, table, indices), Access.AS_HELD)
    if found is not None:
        return found
    if model.device.captures_this_stream():
        raise no_room_in_a_graph([weight])
    if not indices.numel():
        return indices.new_empty((*indices.shape, table.shape[1]), dtype=table.dtype)
    rows, places = indices.cpu().reshape(-1), None
    if len(rows) > 1:  # in decoding there is one, and each operator shows
        rows, places = rows.view(indices.shape).unique(return_inverse=True)
    values = _rows_on_host(table, rows)
    model.count_bypass(values.nbytes)
    if places is None:
        return values.view(*indices.shape, -1).to(table.device, copy=True)
    return torch.embedding(values.to(table.device), places.to(table.device))
