"""Finds a module's large parameters, and the spans of memory behind them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from .errors import UsageError, warn_once
from .model import Model
from .raw import bytes_of, bytes_versioned_with
from .sizes import KIB, MIB, format_size, round_down
from .tensor import OffloadedTensor, is_dense, wrap
from .weight import Weight

# Below this, a lease costs more than the memory is worth.
MIN_WEIGHT_BYTES = 64 * KIB
WORTH_A_WARNING_BYTES = 16 * MIB


@dataclass
class Span:
    """Parameters that overlap in one storage, and so must move as one."""

    name: str
    begin: int
    end: int
    parameters: list[nn.Parameter]

    @property
    def size(self) -> int:
        return self.end - self.begin

    def adopt(self, model: Model) -> Iterator[tuple[nn.Parameter, OffloadedTensor]]:
        """Takes the memory as the host copy, and yields each parameter with its stand-in."""
        first = self.parameters[0]
        storage = first.untyped_storage()
        if self.size < storage.nbytes():
            storage = storage[self.begin : self.end]
        # Writes through older state dicts must be noticed, if they can be.
        watched = first.is_cpu and not first.is_inference()
        host = bytes_versioned_with(first, storage) if watched else bytes_of(storage).cpu()
        weight = Weight(model, self.name, host)
        weight.private = not first.is_cpu
        for parameter in self.parameters:
            offset = parameter.storage_offset() - self.begin // parameter.element_size()
            yield parameter, wrap(weight, parameter, int(offset))


def _span_of(name: str, parameter: nn.Parameter) -> Span:
    last = sum((n - 1) * step for n, step in zip(parameter.shape, parameter.stride(), strict=True))
    begin = int(parameter.storage_offset()) * parameter.element_size()
    return Span(name, begin, begin + (last + 1) * parameter.element_size(), [parameter])


def _merge(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.begin):
        if merged and span.begin < merged[-1].end:
            merged[-1].end = max(merged[-1].end, span.end)
            merged[-1].parameters += span.parameters
        else:
            merged.append(span)
    for span in merged:
        span.begin = round_down(span.begin, max(p.element_size() for p in span.parameters))
    return merged


def _check_usable(module: nn.Module) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise UsageError("a TorchScript module cannot be offloaded: pass the original module")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(f"{name!r} is lazy: run the model once before offloading it")
        if tensor.is_meta:
            raise UsageError(f"{name!r} is on the meta device: load its values before offloading")


def find_spans(module: nn.Module) -> list[Span]:
    """The spans that are worth offloading and not offloaded yet, in order of registration."""
    _check_usable(module)
    # cuDNN re-points an RNN's parameters at a flat buffer of its own.
    recurrent = {
        id(parameter)
        for part in module.modules()
        if isinstance(part, nn.RNNBase)
        for parameter in part.parameters()
    }
    by_storage: dict[tuple[torch.device, int], list[Span]] = defaultdict(list)
    staying: dict[str, int] = {}
    for name, parameter in module.named_parameters():
        if is_dense(parameter) and id(parameter) not in recurrent:
            key = (parameter.device, parameter.untyped_storage().data_ptr())
            by_storage[key].append(_span_of(name, parameter))
        elif not isinstance(parameter, OffloadedTensor):
            staying[name] = parameter.numel() * parameter.element_size()

    if sum(staying.values()) >= WORTH_A_WARNING_BYTES:
        warn_once(
            f"{format_size(sum(staying.values()))} of parameters stay on the device, such as "
            f"{max(staying, key=staying.__getitem__)!r}: those of RNNs, tensor subclasses, and "
            "sparse or complex ones are not offloaded"
        )
    spans = (span for overlapping in by_storage.values() for span in _merge(overlapping))
    return [span for span in spans if span.size >= MIN_WEIGHT_BYTES]
