"""Reads the header of a safetensors file, and believes nothing in it unchecked.

The safetensors package does not tell where a tensor lies in its file, which is all that we need.
"""

import json
import math
import reprlib
from typing import Any

import torch

from aimdo_core.base.errors import CheckpointError
from aimdo_core.base.sizes import MAX_BYTES
from aimdo_core.memory.file import File
from aimdo_core.sources.extent import Extent

from ..entry import Entry

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def _damaged(file: File, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is not a whole safetensors file: {fault}. Download or save it again."
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} comes twice")
        found[key] = value
    return found


def _parse(file: File) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors begin."""
    if file.size < LENGTH_BYTES:
        raise _damaged(file, f"it has only {file.size} bytes")
    length = int.from_bytes(Extent(file, "header", 0, LENGTH_BYTES).read_bytes(), "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(file, f"its header claims {length} bytes, and the limit is 100 MB")
    if length > file.size - LENGTH_BYTES:
        raise _damaged(file, f"it is truncated inside its header of {length} bytes")
    try:
        header = json.loads(
            Extent(file, "header", LENGTH_BYTES, length).read_bytes().decode(),
            object_pairs_hook=_unique_keys,
        )
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not valid JSON ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(file, "its header is not a JSON object")
    header.pop("__metadata__", None)
    return header, LENGTH_BYTES + length


def _are_sizes(values: Any) -> bool:
    return (
        isinstance(values, list)
        and len(values) <= MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
    )


def _entry(file: File, name: str, fields: Any, start: int) -> Entry:
    fields = fields if isinstance(fields, dict) else {}
    kind, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if (
        not (isinstance(kind, str) and _are_sizes(shape) and _are_sizes(offsets))
        or len(offsets) != 2
    ):
        raise _damaged(file, f"{name!r} lacks a valid dtype, shape or pair of offsets")
    if kind not in _DTYPES:
        raise CheckpointError(
            f"{name!r} in {file.path} has the dtype {reprlib.repr(kind)}, which aimdo does not "
            "read: load the model with its own library, and offload it without a checkpoint"
        )
    begin, end = offsets
    needed = math.prod(shape) * _DTYPES[kind].itemsize
    if end - begin != needed:
        raise _damaged(file, f"{name!r} has {end - begin} bytes, but {kind} {shape} needs {needed}")
    if math.prod(filter(None, shape)) >= MAX_BYTES:  # an empty tensor's strides can overflow too
        raise _damaged(file, f"{name!r} has the impossible shape {shape}")
    return Entry(Extent(file, name, start + begin, needed), _DTYPES[kind], tuple(shape))


def read_entries(file: File) -> dict[str, Entry]:
    header, start = _parse(file)
    entries = {name: _entry(file, name, fields, start) for name, fields in header.items()}
    end, previous = start, "header"
    for extent in sorted((e.extent for e in entries.values()), key=lambda e: (e.offset, e.size)):
        if extent.offset != end:
            raise _damaged(file, f"{extent.name!r} does not begin where {previous!r} ends")
        end, previous = end + extent.size, extent.name
        if end > file.size:
            raise _damaged(file, f"it is truncated at byte {file.size}, inside {previous!r}")
    if end != file.size:
        raise _damaged(file, f"it has {file.size - end} bytes too many after {previous!r}")
    return entries
