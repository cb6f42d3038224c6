"""Finds a module's large tensors, and the spans of memory behind them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from aimdo_core.base.errors import UsageError
from aimdo_core.base.sizes import KIB, MIB, round_down
from aimdo_core.engine.model import Model
from aimdo_core.sources.ram import Ram, copy_into_ram
from aimdo_core.sources.source import Source
from aimdo_core.tensor.offloaded import OffloadedTensor, is_movable, wrap
from aimdo_core.torch_compat.internals import own_buffers, own_parameters, storage_identity
from aimdo_core.torch_compat.plain_tensors import bare, bytes_of, bytes_versioned_with, span_of
from aimdo_core.weights.shared_storage import SharedStorage
from aimdo_core.weights.weight import Role, Weight

# Below this, a lease costs more than the memory is worth.
MIN_WEIGHT_BYTES = 64 * KIB
# Below this, streaming a table costs less than waiting for its indices.
MIN_EMBEDDING_BYTES = MIB


Named = Iterable[tuple[str, torch.Tensor]]


@dataclass
class Span:
    """Tensors that overlap in one storage, and so must move as one."""

    name: str
    begin: int
    end: int
    tensors: list[torch.Tensor]
    source: Source | None = None  # where their values are, if not in that storage
    role: Role = Role.PARAMETER

    @property
    def size(self) -> int:
        return self.end - self.begin

    def offset_of(self, tensor: torch.Tensor) -> int:
        return int(tensor.storage_offset()) - self.begin // tensor.element_size()

    def is_embedding(self, embeddings: set[int]) -> bool:
        is_embedding = self.role is Role.PARAMETER and all(
            id(each) in embeddings for each in self.tensors
        )
        return is_embedding and self.size >= MIN_EMBEDDING_BYTES

    def storage(self) -> torch.UntypedStorage:
        whole = bare(self.tensors[0]).untyped_storage()
        return whole[self.begin : self.end] if self.size < whole.nbytes() else whole

    def copy_in_ram(self) -> Ram:
        return copy_into_ram(self._memory())

    def _memory(self) -> Ram:
        first, storage = bare(self.tensors[0]), self.storage()
        # For as long as it is shared, writes to it must be noticed, if they can be.
        watched = first.is_cpu and not first.is_inference()
        host = bytes_versioned_with(first, storage) if watched else bytes_of(storage).cpu()
        return Ram(host, private=not first.is_cpu)

    def offload_into(
        self, model: Model, embeddings: set[int], *, as_alias: bool = False
    ) -> Iterator[tuple[torch.Tensor, OffloadedTensor]]:
        """Takes the memory as a weight's source, and yields each tensor with its replacement.

        As an alias, the weight stays one with that memory for all who hold it.
        """
        source = self.source or self._memory()
        if as_alias and isinstance(source, Ram) and not source.private:
            source = copy_into_ram(source)  # the simulator's device memory, which is RAM
        weight = Weight(model, self.name, source, self.role, self.tensors)
        if as_alias:
            storage = bare(self.tensors[0]).untyped_storage()
            weight.share(SharedStorage(storage, self.begin, self.end, origin=self.begin))
        weight.segment.is_embedding = self.is_embedding(embeddings)
        for tensor in self.tensors:
            yield tensor, wrap(weight, bare(tensor), self.offset_of(tensor))


def _span_of(name: str, tensor: torch.Tensor) -> Span:
    return Span(name, *span_of(bare(tensor)), [tensor])


def _merge(spans: list[Span], role: Role | None) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.begin):
        if merged and span.begin < merged[-1].end:
            merged[-1].end = max(merged[-1].end, span.end)
            merged[-1].tensors += span.tensors
        else:
            merged.append(span)
    for span in merged:
        span.begin = round_down(span.begin, max(t.element_size() for t in span.tensors))
        is_buffer = not any(isinstance(tensor, nn.Parameter) for tensor in span.tensors)
        span.role = role or (Role.BUFFER if is_buffer else Role.PARAMETER)
    return merged


def group_into_spans(tensors: Named, role: Role | None = None) -> list[Span]:
    """With no `role`, each is a parameter or a buffer, as its tensors are."""
    by_storage: dict[tuple[torch.device, int], list[Span]] = defaultdict(list)
    for name, tensor in tensors:
        storage = bare(tensor).untyped_storage()
        identity = storage_identity(storage) if tensor.is_meta else storage.data_ptr()
        by_storage[tensor.device, identity].append(_span_of(name, tensor))
    return [span for overlapping in by_storage.values() for span in _merge(overlapping, role)]


def find_spans(tensors: Named, role: Role | None = None) -> list[Span]:
    """The spans that are worth offloading and not offloaded yet, in the order given."""
    large = (
        (name, tensor)
        for name, tensor in tensors
        if is_movable(tensor) and bare(tensor).untyped_storage().nbytes() >= MIN_WEIGHT_BYTES
    )
    return [span for span in group_into_spans(large, role) if span.size >= MIN_WEIGHT_BYTES]


def find_embeddings(module: nn.Module) -> set[int]:
    """The ids of the parameters that only embedding layers hold."""
    held: dict[bool, set[int]] = {True: set(), False: set()}
    for part in module.modules():
        held[isinstance(part, nn.Embedding)].update(map(id, own_parameters(part).values()))
    return held[True] - held[False]


def check_usable(module: nn.Module) -> str | None:
    """Returns the name of its first tensor that is on the meta device, if one is."""
    empty = None
    for prefix, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise UsageError("a TorchScript module cannot be offloaded: pass the original module")
        for attribute, tensor in (*own_parameters(part).items(), *own_buffers(part).items()):
            name = f"{prefix}.{attribute}".lstrip(".")
            if nn.parameter.is_lazy(tensor):
                raise UsageError(f"{name!r} is lazy: run the model once before offloading it")
            if tensor is not None and tensor.is_meta:
                empty = empty or name
    return empty
