"""Reads the header of a safetensors file, and believes nothing in it unchecked.

The safetensors package does not tell where a tensor lies in its file, which is all that we need.
"""

import itertools
import math
import reprlib
from pathlib import Path
from typing import Any

import torch

from aimdo_core.backend.native import Library
from aimdo_core.base.errors import CheckpointError
from aimdo_core.base.sizes import MAX_BYTES
from aimdo_core.memory.file import File, open_shared
from aimdo_core.sources.extent import Extent

from ..entry import Entry
from . import foreign
from .header_json import LongValueError, NotAnObjectError, tensors_in

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64
# So many are parsed before they are checked.
BATCH_TENSORS = 64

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
    "F4": torch.float4_e2m1fn_x2,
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
    if message := foreign.describe(file.path):
        return CheckpointError(message)
    if foreign.is_text(file.path):
        return CheckpointError(
            f"{file.path} is text, such as a configuration or a server's error, and no safetensors "
            f"file ({fault}). Check the path, or download the weights again."
        )
    return CheckpointError(
        f"{file.path} is not a whole safetensors file: {fault}. Download or save it again."
    )


def _lacks(file: File, name: str) -> CheckpointError:
    if name == "__metadata__":
        return _damaged(file, "its metadata holds other things than strings")
    return _damaged(file, f"{name[:200]!r} lacks a valid dtype, shape or pair of offsets")


def _header_length(file: File) -> int:
    if file.size < LENGTH_BYTES:
        raise _damaged(file, f"it has only {file.size} bytes")
    length = int.from_bytes(Extent(file, "header", 0, LENGTH_BYTES).read_bytes(), "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(file, f"its header claims {length} bytes, and the limit is 100 MB")
    if length > file.size - LENGTH_BYTES:
        raise _damaged(file, f"it is truncated inside its header of {length} bytes")
    return length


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
        raise _lacks(file, name)
    if kind not in _DTYPES:
        raise CheckpointError(
            f"{name!r} in {file.path} has the dtype {reprlib.repr(kind)}, which aimdo does not "
            f"read: {foreign.USE_THE_LIBRARY}"
        )
    if kind == "F4":  # the file counts values, and torch counts pairs
        if not shape or shape[-1] % 2:
            raise CheckpointError(
                f"{name!r} in {file.path} has rows of an odd number of 4-bit values, which torch "
                "cannot hold: save it with an even number"
            )
        shape = [*shape[:-1], shape[-1] // 2]
    begin, end = offsets
    needed = math.prod(shape) * _DTYPES[kind].itemsize
    if end - begin != needed:
        raise _damaged(file, f"{name!r} has {end - begin} bytes, but {kind} {shape} needs {needed}")
    if math.prod(filter(None, shape)) >= MAX_BYTES:  # an empty tensor's strides can overflow too
        raise _damaged(file, f"{name!r} has the impossible shape {shape}")
    return Entry(Extent(file, name, start + begin, needed), _DTYPES[kind], tuple(shape))


def _parse(file: File, length: int) -> dict[str, Entry]:
    entries = {}
    try:
        tensors = tensors_in(Extent(file, "header", LENGTH_BYTES, length).read_bytes().decode())
        while batch := list(itertools.islice(tensors, BATCH_TENSORS)):
            for name, fields in batch:
                entries[name] = _entry(file, name, fields, LENGTH_BYTES + length)
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not valid JSON ({error})") from None
    except NotAnObjectError:
        raise _damaged(file, "its header is not a JSON object") from None
    except LongValueError as error:
        raise _lacks(file, error.args[0]) from None
    return entries


def read_entries(library: Library, path: Path) -> dict[str, Entry]:
    file = open_shared(library, path)
    length = _header_length(file)
    entries, start = _parse(file, length), LENGTH_BYTES + length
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
