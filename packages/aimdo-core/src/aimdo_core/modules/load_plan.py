"""Decides where each tensor of a module gets its values in a checkpoint, and changes nothing."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from aimdo_core.base.errors import CheckpointError, UsageError, warn_once
from aimdo_core.base.progress import Progress
from aimdo_core.base.sizes import format_size
from aimdo_core.checkpoint.conventions import kept_in_float32
from aimdo_core.checkpoint.entry import Entry
from aimdo_core.checkpoint.formats.foreign import USE_THE_LIBRARY
from aimdo_core.checkpoint.leftovers import Leftovers, report_unused
from aimdo_core.checkpoint.opening import Checkpoint
from aimdo_core.device.device import Device
from aimdo_core.sources.casts import cast_of
from aimdo_core.sources.source import Source
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense
from aimdo_core.torch_compat.internals import (
    own_buffers,
    own_parameters,
    storage_identity,
    unsaved_buffer_names,
)
from aimdo_core.weights.weight import Role

from .converter import is_small_enough
from .inventory import staying_parameters
from .spans import MIN_WEIGHT_BYTES, Span, group_into_spans

# An encoder and a decoder share their table with an output layer.
MOST_TIED = 3
_BUILD_EMPTY = "build the model under accelerate.init_empty_weights(), which keeps buffers real"


@dataclass
class LoadPlan:
    on_file: list[Span] = field(default_factory=list)
    # The module's tensor, and its values.
    in_memory: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


def _named_tensors(module: nn.Module) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Under every name that a tied tensor has; and the names of buffers that are never saved."""
    tensors, unsaved = {}, set()
    for prefix, part in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*own_parameters(part).items(), *own_buffers(part).items()):
            name = f"{prefix}.{attribute}".lstrip(".")
            if tensor is not None:
                tensors[name] = tensor
            if attribute in unsaved_buffer_names(part):
                unsaved.add(name)
    return tensors, unsaved


def _by_models_names(names: set[str], entries: dict[str, Entry]) -> dict[str, Entry]:
    """A checkpoint may be of the model's one part, or of a model that has ours as a part."""
    if not names or not names.isdisjoint(entries):
        return entries
    readings = [
        {f"{part}.{key}": entry for key, entry in entries.items()}
        for part in {name.partition(".")[0] for name in names}
    ]
    last = f".{max(names, key=len)}"
    for prefix in {key[: 1 - len(last)] for key in entries if key.endswith(last)}:
        readings.append({k[len(prefix) :]: e for k, e in entries.items() if k.startswith(prefix)})
    fitting = [reading for reading in readings if not names.isdisjoint(reading)]
    return fitting[0] if len(fitting) == 1 else entries


def _check_match(name: str, tensor: torch.Tensor, entry: Entry) -> None:
    if isinstance(tensor, OffloadedTensor):
        raise UsageError(f"{name!r} is offloaded already: use load_state_dict, or a new model")
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
        raise UsageError(
            f"{name!r} is a {type(tensor).__name__}, which a checkpoint's bytes alone cannot fill: "
            f"{USE_THE_LIBRARY}"
        )
    holds_codes = entry.dtype in (torch.uint8, torch.int8) and isinstance(tensor, nn.Parameter)
    if entry.dtype != tensor.dtype and (
        torch.float4_e2m1fn_x2 in (entry.dtype, tensor.dtype)
        or (holds_codes and tensor.is_floating_point())
    ):
        raise CheckpointError(
            f"{entry.extent.name!r} is {entry.dtype} in {entry.extent.file.path}, but "
            f"{tensor.dtype} in the model, and quantised values cannot just be cast: "
            f"{USE_THE_LIBRARY}"
        )
    if entry.shape != tensor.shape:
        raise CheckpointError(
            f"{entry.extent.name!r} has the shape {list(entry.shape)} in {entry.extent.file.path}, "
            f"but {list(tensor.shape)} in the model: build it from this checkpoint's "
            f"configuration. If its library converts the weights as it loads them, "
            f"{USE_THE_LIBRARY}."
        )


def _check_ties(tensors: dict[str, torch.Tensor], used: dict[str, Entry]) -> None:
    """Tensors are tied if they are one, or view the same memory in the same way."""
    firsts: dict[object, Entry] = {}
    for name, entry in used.items():
        tensor = tensors[name]
        place = storage_identity(tensor.untyped_storage()), tensor.storage_offset()
        first = firsts.setdefault((place, tensor.shape, tensor.stride(), tensor.dtype), entry)
        if first is not entry and not first.gives_the_same(entry, tensor.dtype):
            raise CheckpointError(
                f"the model ties {first.extent.name!r} to {entry.extent.name!r}, but they differ "
                f"in {entry.extent.file.path}: build it untied, as with tie_word_embeddings=False, "
                f"or {USE_THE_LIBRARY}"
            )


def _check_precision(module: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    if narrow := list(kept_in_float32(module, dtypes)):
        raise CheckpointError(
            f"the model's library keeps {len(narrow)} of its tensors in float32, such as "
            f"{narrow[0]!r}, which is {dtypes[narrow[0]]} here: make those float32 first, or "
            f"{USE_THE_LIBRARY}"
        )


def _check_none_lost(
    path: Path, missing: dict[str, torch.Tensor], leftovers: Leftovers, any_found: bool
) -> None:
    empty = [name for name, tensor in missing.items() if tensor.is_meta or not any_found]
    sources = (
        (name, leftovers.likely_source(name, missing[name])) for name in empty[:1] or missing
    )
    name, source = next((pair for pair in sources if pair[1]), (next(iter(empty), None), None))
    if name is None:
        return
    others = f", nor {len(empty) - 1} more of the model's tensors" if empty[1:] else ""
    advice = []
    if not source and (not leftovers.suspects or len(empty) <= MOST_TIED):
        advice.append("If weights are tied, tie them first, as with model.tie_weights().")
    if source := source or next(iter(leftovers.suspects.values()), None):
        advice.append(
            f"It holds others, such as {source.extent.name!r}. If the model's library renames or "
            f"fuses tensors as it loads them, {USE_THE_LIBRARY}."
        )
    raise CheckpointError(
        f"{path} does not hold {name!r}{others}: check that it is this model's. {' '.join(advice)}"
    )


def _match(module: nn.Module, checkpoint: Checkpoint) -> dict[torch.Tensor, tuple[str, Entry]]:
    tensors, unsaved = _named_tensors(module)
    entries = _by_models_names(tensors.keys() - unsaved, checkpoint.entries)
    used = {
        name: entries[name]
        for name, tensor in tensors.items()
        if name in entries and (name not in unsaved or tensor.is_meta)
    }
    unused = {name: entry for name, entry in entries.items() if name not in tensors}
    leftovers = Leftovers(checkpoint.path, module, unused, used)
    leftovers.check_harmless()
    for name, entry in used.items():
        _check_match(name, tensors[name], entry)
    matched = {tensors[name]: (name, entry) for name, entry in used.items()}

    absent = [name for name, tensor in tensors.items() if tensor not in matched]
    missing = [name for name in absent if name not in unsaved]
    _check_none_lost(
        checkpoint.path, {name: tensors[name] for name in missing}, leftovers, bool(used)
    )
    _check_precision(module, {name: tensors[name].dtype for name in used})
    _check_ties(tensors, used)
    for name in absent:
        if tensors[name].is_meta:
            raise CheckpointError(
                f"the buffer {name!r} is on the meta device, and is not saved in "
                f"{checkpoint.path}: give it its values first, or {_BUILD_EMPTY}"
            )
    if missing:
        warn_once(
            f"{checkpoint.path} lacks {len(missing)} of the model's tensors, such as "
            f"{missing[0]!r}: they keep the values that they have"
        )
    taken = set(map(id, used.values()))
    report_unused(checkpoint.path, (e for e in checkpoint.entries.values() if id(e) not in taken))
    return matched


def _read_span(span: Span, entries: list[Entry]) -> list[torch.Tensor]:
    """Laid out as the model's tensors are, so that strides and overlaps survive."""
    first = span.tensors[0]
    if not _mismatch(span, entries[0]) and first.stride() == (whole := entries[0].read()).stride():
        return [whole]
    storage = torch.UntypedStorage(span.size, device="cpu")  # type: ignore[no-untyped-call]
    filled = []
    for tensor, entry in zip(span.tensors, entries, strict=True):
        values = torch.empty(0, dtype=tensor.dtype, device="cpu")
        values.set_(storage, span.offset_of(tensor), tensor.shape, tensor.stride())
        # Without the repeats of an expanded tensor, to which nothing may be written.
        once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
        values[once].copy_(entry.read()[once])
        filled.append(values)
    return filled


def _warn_of_copies(copied: dict[str, list[Span]]) -> None:
    for reason, spans in copied.items():
        size = format_size(sum(span.size for span in spans))
        warn_once(
            f"{size} of weights, such as {spans[0].name!r}, are copied into RAM: the model {reason}"
        )


def _mismatch(span: Span, entry: Entry) -> str | None:
    first = span.tensors[0]
    if len(span.tensors) > 1 or not first.is_contiguous():
        return "lays them out otherwise than the file does"
    if first.dtype != entry.dtype:
        return f"has them as {first.dtype}. Build it as {entry.dtype} to read them from the file"
    return None


def _source_of(span: Span, entry: Entry, device: Device) -> Source | None:
    first = span.tensors[0]
    if len(span.tensors) > 1 or not first.is_contiguous():
        return None
    if first.dtype == entry.dtype:
        return entry.extent
    return cast_of(entry.extent, entry.dtype, first.dtype, device)


def plan_load(module: nn.Module, checkpoint: Checkpoint, device: Device) -> LoadPlan:
    """Reads all that will not stay in the file, so that nothing can fail later."""
    matched = _match(module, checkpoint)
    staying = staying_parameters(module)
    plan, copied = LoadPlan(), defaultdict(list)
    to_read = []
    for span in group_into_spans((name, tensor) for tensor, (name, _) in matched.items()):
        entries = [matched[tensor][1] for tensor in span.tensors]
        first = span.tensors[0]
        fits = span.role is Role.PARAMETER or is_small_enough(span, device)
        if span.size >= MIN_WEIGHT_BYTES and fits and is_dense(first):
            if not (source := _source_of(span, entries[0], device)):
                copied[_mismatch(span, entries[0]) or ""].append(span)
            elif id(first) not in staying:
                plan.on_file.append(replace(span, source=source))
                continue
        to_read.append((span, entries))
    with Progress("reading weights", sum(span.size for span, _ in to_read)) as progress:
        for span, entries in to_read:
            plan.in_memory += zip(span.tensors, _read_span(span, entries), strict=True)
            progress.advance(span.size)
    _warn_of_copies(copied)
    return plan
