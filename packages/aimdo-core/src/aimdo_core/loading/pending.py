"""Frees the memory of weights as a loader puts them in their layers, so that they never gather.

The loader must not notice: each still reports the device that it was put on.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from aimdo_core.base.sizes import MIB
from aimdo_core.modules.converter import Converter, LoadContext, spans_to_take
from aimdo_core.modules.inventory import inner_tensors, own_tensors
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.sources.origins import Origins
from aimdo_core.tensor.host_view import is_pending, unread_view_of
from aimdo_core.tensor.identity import swap_tensor, wrap_like
from aimdo_core.tensor.offloaded import is_dense, is_movable
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import other_holders
from aimdo_core.weights.weight import Weight

from .freed_ram import trim_heap

# Looking at every layer takes about as long as copying this much, for each so many of them.
BYTES_PER_SCAN, LAYERS_PER_SCAN = 16 * MIB, 512


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def return_to_files(origins: Origins, layers: Iterable[nn.Module]) -> None:
    """An operator that reads a pending weight brings it into RAM."""
    tensors = (tensor for layer in layers for tensor in own_tensors(layer))
    for weight in {each._weight for each in tensors if is_pending(each)}:
        model, segment = weight.model, weight.segment
        if weight.is_in_ram and id(segment) not in model.exported:
            with weight.write_lock, model.lock:
                if source := origins.source_holding(weight.name, weight, weight.read()):
                    model.change_source(segment, source)


def _is_alone(tensor: torch.Tensor) -> bool:
    """Or the loader may yet change it through another."""
    return is_dense(tensor) and other_holders(tensor.untyped_storage()) == 1


def _has_weights_on_gpu(layer: nn.Module) -> bool:
    tensors = [each for each in own_tensors(layer) if not each.is_meta and is_on_gpu(each)]
    parts = (*tensors, *(inner.tensor for each in tensors for inner in inner_tensors(each)))
    return any(is_movable(each) and each.nbytes >= MIN_WEIGHT_BYTES for each in parts)


class LayerScanner:
    def __init__(self, context: LoadContext) -> None:
        self._context = context
        # By id, since a module may define its own equality.
        self._layers = weakref.WeakValueDictionary[int, nn.Module]()
        self._unscanned_bytes = 0

    def watch(self, layer: nn.Module) -> None:
        self._layers[id(layer)] = layer

    def layers(self) -> list[nn.Module]:
        return list(self._layers.values())

    def count(self, size: int) -> None:
        """Of so many bytes that the loader has copied, or is about to read."""
        self._unscanned_bytes += size
        if self._unscanned_bytes < BYTES_PER_SCAN * max(1, len(self._layers) // LAYERS_PER_SCAN):
            return
        self._unscanned_bytes = 0
        with internals.without_function_modes(), internals.inference_mode(False):
            layers = self.layers()
            return_to_files(self._context.origins, layers)
            for tensors in self._copies_in(layers):
                self._leave_in_files(tensors)
            for layer in filter(_has_weights_on_gpu, layers):
                self._offload(layer)
        trim_heap()

    def _copies_in(self, layers: list[nn.Module]) -> list[list[torch.Tensor]]:
        """For each copy of a file's bytes that only layers hold, the tensors that share it."""
        sharing = defaultdict[torch.UntypedStorage, dict[int, torch.Tensor]](dict)
        for tensor in (each for layer in layers for each in own_tensors(layer)):
            if is_dense(tensor) and tensor.is_cpu and not is_on_gpu(tensor):
                sharing[tensor.untyped_storage()][id(tensor)] = tensor
        return [
            list(tensors.values())
            for storage, tensors in sharing.items()
            if self._context.origins.is_copy(storage) and other_holders(storage) == len(tensors)
        ]

    def _leave_in_files(self, tensors: list[torch.Tensor]) -> None:
        """Empties the list."""
        origins, room = self._context.origins, self._context.pending
        storage = tensors[0].untyped_storage()
        spans = spans_to_take((("a weight", each) for each in tensors), room.device)
        tensors.clear()
        for span in spans:
            if extent := origins.extent_of(span.name, storage, span.begin, span.end):
                weight = Weight(room, span.name, extent, span.role, span.tensors)
                weight.is_pending = True
                origins.note_copy(weight, origins.runs_noted(storage, span.begin, span.end))
                self._context.unread.weights.add(weight)
                for tensor in span.tensors:
                    view = unread_view_of(weight, tensor, span.offset_of(tensor))
                    swap_tensor(tensor, wrap_like(tensor, view))

    def _offload(self, layer: nn.Module) -> None:
        room = self._context.pending
        converter = Converter(layer, room, self._context)
        named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        here = [pair for pair in named if pair[1].device == room.device.torch_device]
        for span in spans_to_take((pair for pair in here if _is_alone(pair[1])), room.device):
            converter.take(span)
        converter.take_as_they_are(layer, "")
