"""A driver for Triton whose GPU is the interpreter, and whose memory is CPU tensors."""

import struct
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime.cache import get_cache_manager

from aimdo_core.torch_compat.plain_tensors import elements_spanned
from aimdo_kernels._runtime.targets import Target
from aimdo_kernels._support import triton_target

from .interpreter.waves import Kernel

MAX_SHARED_BYTES, MAX_THREADS = 64 << 10, 1024


def _range_of(tensor):
    return tensor.data_ptr(), elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize


def _bits_of(kind, value):
    if torch.is_tensor(value):
        return value.data_ptr()
    return int.from_bytes(struct.pack("<f", value), "little") if kind == "fp32" else int(value)


class Gpu:
    def __init__(self, name, wave_order):
        self.target, self.wave_order = Target(name), wave_order
        self.executed = set()  # the kernels that have run to their end, as Triton's functions
        self.addressed = WeakIdKeyDictionary()  # tensors that a kernel may be given as numbers
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": MAX_SHARED_BYTES},
            load_binary=lambda *_: ("module", "function", 0, 0, MAX_THREADS),
        )

    def get_current_target(self):
        return triton_target(self.target)

    def get_current_device(self):
        """Triton keeps the kernels that it has loaded under this key."""
        return self

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        path = get_cache_manager(metadata.hash).get_file(f"{metadata.name}.amdgcn")
        kernel = Kernel(Path(path).read_text(), metadata.num_warps, metadata.shared)

        def launch(x, y, z, stream, function, packed, details, on_enter, on_exit, *values):
            pairs = zip(source.signature.values(), values, strict=True)
            arguments = [_bits_of(kind, value) for kind, value in pairs if kind != "constexpr"]
            tensors = [each for each in values if torch.is_tensor(each)] or list(self.addressed)
            kernel.launch((x, y, z), arguments, map(_range_of, tensors), self.wave_order)
            if x * y * z:
                self.executed.add(source.fn)

        return launch
