"""Runs attention by heads and a product by rows, when their operands have no room in VRAM.

Pieces may get another kernel than the whole, and so other bits. So the first such call runs whole,
however slowly, and later ones are cut only if its pieces gave the same bits.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors
from aimdo_core.torch_compat.plain_tensors import as_bits

# By operator: the dimension, and how many of its first arguments may have it.
_AXES = {"aten.scaled_dot_product_attention.default": (-3, 4), "aten.linear.default": (-2, 1)}
_DROPOUT = 4  # the place of attention's argument
# A result with fewer among its first values would be equal in any order of summation.
SAMPLED, FEWEST_DISTINCT = 4096, 64
MOST_PIECES = 256  # or the host would set the pace


class Cut(NamedTuple):
    """One that has been shown equal, and the result that it fills."""

    length: int
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    piece_bytes: int
    result_bytes: int


def _settings(device: torch.device) -> Hashable:
    """All else by which torch chooses these kernels."""
    gpu: Any = torch.backends.cuda
    matmul = gpu.matmul
    kinds = (gpu.flash_sdp_enabled, gpu.mem_efficient_sdp_enabled, gpu.cudnn_sdp_enabled)
    return (
        *(is_enabled() for is_enabled in kinds),
        *internals.attention_priorities(),
        getattr(matmul, "fp32_precision", None) or matmul.allow_tf32,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        internals.blas_library(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
    )


def _form_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class Cuttable:
    """One call."""

    def __init__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._dim, count = _AXES[name]
        self._lengths = {
            at: each.shape[self._dim]
            for at, each in enumerate(args[:count])
            if each is not None and each.dim() >= -self._dim and each.shape[self._dim] > 1
        }
        # Several heads of queries may share one of keys.
        self.length = math.gcd(*self._lengths.values()) if 0 in self._lengths else 1
        self.signature = (
            name,
            repr(map_tensors(_form_of, (args, kwargs))),
            _settings(args[0].device),
        )

    def _pieces(self, call: Callable[..., Any], length: int) -> Iterator[tuple[Tensor, int]]:
        """Each one's result, and where that begins in the whole."""
        for begin in range(0, self.length, length):
            args, count = list(self._args), min(length, self.length - begin)
            for at, whole in self._lengths.items():
                share = whole // self.length
                args[at] = args[at].narrow(self._dim, begin * share, count * share).clone()
            yield call(*args, **self._kwargs), begin * self._lengths[0] // self.length

    def run(self, call: Callable[..., Any], cut: Cut, into: torch.UntypedStorage | None) -> Tensor:
        options: dict[str, Any] = {"dtype": cut.dtype, "device": self._args[0].device}
        if into is None:
            result = torch.empty_strided(cut.shape, cut.stride, **options)
        else:
            result = torch.empty(0, **options).set_(into, 0, cut.shape, cut.stride)
        for piece, begin in self._pieces(call, cut.length):
            result.narrow(self._dim, begin, piece.shape[self._dim]).copy_(piece)
            del piece  # before the next is made
        return result

    def is_telling(self, whole: Tensor) -> bool:
        first = whole.as_strided((min(SAMPLED, whole.numel()),), (1,)).cpu()
        return bool(first.isfinite().all()) and len(set(first.tolist())) >= FEWEST_DISTINCT

    def tried(self, call: Callable[..., Any], whole: Tensor, piece_bytes: int) -> Cut | None:
        """None if its bits differ. The pieces are even, as a short one may get another kernel."""
        size = whole.nbytes + sum(self._args[at].nbytes for at in self._lengths)
        longest = max(self.length * piece_bytes // size, 1)
        count = min(max(math.ceil(self.length / longest), 2), MOST_PIECES)
        length = math.ceil(self.length / count)
        for piece, begin in self._pieces(call, length):
            wanted = whole.narrow(self._dim, begin, piece.shape[self._dim])
            if not torch.equal(as_bits(piece), as_bits(wanted)):
                return None
        sizes = size * length // self.length, whole.untyped_storage().nbytes()
        return Cut(length, whole.shape, whole.stride(), whole.dtype, *sizes)


def cuttable(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cuttable | None:
    if name not in _AXES or any(args[_DROPOUT : _DROPOUT + 1]):
        return None
    if any(each.is_nested or each.is_complex() for each in args[:3] if each is not None):
        return None
    call = Cuttable(name, args, kwargs)
    return call if call.length > 1 else None
