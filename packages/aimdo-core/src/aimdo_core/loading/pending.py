"""Frees the memory of weights as a loader puts them in their layers, so that they never gather.

The loader must not notice: each still reports the device that it was put on.
"""

import ctypes
import platform
import weakref

import torch
from torch import nn

from aimdo_core.base.sizes import MIB
from aimdo_core.modules.converter import Converter, LoadContext, spans_to_take
from aimdo_core.modules.inventory import inner_tensors, own_tensors
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.tensor.host_view import unread_view_of
from aimdo_core.tensor.identity import swap_tensor, wrap_like
from aimdo_core.tensor.offloaded import is_dense, is_movable
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import other_holders
from aimdo_core.weights.weight import Weight

# Looking at every layer takes about as long as copying this much, for each so many of them.
BYTES_PER_SCAN, LAYERS_PER_SCAN = 16 * MIB, 512


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def give_back_free_ram() -> None:
    """glibc keeps freed tensors of up to 32 MiB, which came to two thirds of a mixture's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_alone(tensor: torch.Tensor) -> bool:
    """Or the loader may yet change it through another."""
    return is_dense(tensor) and other_holders(tensor.untyped_storage()) == 1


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

    def after_copy_of(self, size: int) -> None:
        self._unscanned_bytes += size
        if self._unscanned_bytes < BYTES_PER_SCAN * max(1, len(self._layers) // LAYERS_PER_SCAN):
            return
        self._unscanned_bytes = 0
        with internals.without_function_modes(), internals.inference_mode(False):
            for layer in self.layers():
                self._scan(layer)
        give_back_free_ram()

    def _scan(self, layer: nn.Module) -> None:
        on_gpu = False
        for tensor in own_tensors(layer):
            if tensor.is_meta:
                continue
            if is_on_gpu(tensor):
                parts = (tensor, *(inner.tensor for inner in inner_tensors(tensor)))
                on_gpu |= any(is_movable(t) and t.nbytes >= MIN_WEIGHT_BYTES for t in parts)
            elif type(tensor) is nn.Parameter and _is_alone(tensor):
                self._leave_in_files(tensor)
        if on_gpu:
            self._offload(layer)

    def _leave_in_files(self, parameter: nn.Parameter) -> None:
        origins, storage = self._context.origins, parameter.untyped_storage()
        if origins.is_copy(storage) and (
            extent := origins.extent_of("a fused weight", storage, 0, storage.nbytes())
        ):
            weight = Weight(self._context.pending, extent.name, extent, views=[parameter])
            swap_tensor(parameter, wrap_like(parameter, unread_view_of(weight, parameter)))

    def _offload(self, layer: nn.Module) -> None:
        room = self._context.pending
        converter = Converter(layer, room, self._context)
        named = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        here = [pair for pair in named if pair[1].device == room.device.torch_device]
        for span in spans_to_take((pair for pair in here if _is_alone(pair[1])), room.device):
            converter.take(span)
        converter.take_as_they_are(layer, "")
