"""Ways for the device to dequantise GGUF's blocks, each tested against the library's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from aimdo_core.device.device import Device
from aimdo_core.sources.casts import same_values
from aimdo_core.sources.derived import Block, Derive, Derived, Kernel
from aimdo_core.sources.source import Source
from aimdo_core.torch_compat.current_device import on_gpu
from aimdo_core.torch_compat.internals import current_device_getter, kernel_on
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.triton_support import require_triton

from .unpacking import if_it_works

# Given the flat bytes of some blocks, it returns their values.
Dequantise = Callable[[torch.Tensor], torch.Tensor]
# Odd, so that Triton takes nothing for granted about the count.
TESTED_BLOCKS = 4099


@dataclass(frozen=True)
class Format:
    """One kind of block, as one library reads it."""

    kind: str
    values: int  # in a block
    stored_bytes: int
    dtype: torch.dtype
    on_host: Dequantise  # the library's, whose results are the true ones
    in_torch: Dequantise | None  # for any device, in many launches
    cast: torch.dtype | None = None  # of those results

    @property
    def block(self) -> Block:
        return Block(self.stored_bytes, self.values * (self.cast or self.dtype).itemsize)

    def __call__(self, stored: torch.Tensor, result: torch.Tensor) -> None:
        dequantise = self.on_host if stored.is_cpu else self.in_torch
        assert dequantise
        result.view(self.cast or self.dtype).copy_(dequantise(stored).reshape(-1))


class _InTriton(Kernel):
    def __init__(self, form: Format, device: Device) -> None:
        require_triton(device.torch_device)
        from aimdo_core.torch_compat.triton_floats import DTYPES

        from . import gguf_kernel

        self._format, self._device, self._current = form, device, current_device_getter()
        self._constants = (form.kind, form.values, form.stored_bytes, DTYPES[torch.float32])
        dtype, self._runs_per_program = form.cast or form.dtype, gguf_kernel.RUNS_PER_PROGRAM
        self._run_bytes = gguf_kernel.RUN_SIZE * dtype.itemsize
        # It is compiled for bytes that are not aligned, and for any count.
        stored = torch.zeros(form.stored_bytes + 1, dtype=torch.uint8, device=device.torch_device)
        arguments = (stored[1:], stored.new_empty(form.values, dtype=dtype), 2, *self._constants)
        options = {"num_warps": gguf_kernel.WARPS, "enable_fp_fusion": False}
        self._compiled = on_gpu(
            device.ordinal, lambda: gguf_kernel.from_blocks[(1,)](*arguments, **options)
        )

    def __call__(self, stored: torch.Tensor, result: torch.Tensor) -> None:
        if stored.is_cpu:
            self._format(stored, result)
        else:
            stream = self._device.current_stream()
            self.launch(stored.data_ptr(), result.data_ptr(), stream, len(result))

    def launch(self, stored: int, target: int, stream: int, size: int) -> None:
        if self._current() != (ordinal := self._device.ordinal):
            on_gpu(ordinal, lambda: self.launch(stored, target, stream, size))
            return
        runs = size // self._run_bytes
        programs = -(-runs // self._runs_per_program)
        kernel_on(self._compiled, programs, 1, stream)(stored, target, runs, *self._constants)

    def cast_to(self, old: torch.dtype, new: torch.dtype) -> Kernel | None:
        form = self._format
        return (
            None
            if form.cast or old != form.dtype
            else _kernel(replace(form, cast=new), self._device)
        )


@in_plain_mode
def _gives_true_values(derive: Derive, form: Format, device: Device) -> bool:
    """For random bytes, in which every field takes every value."""
    generator, count = torch.Generator().manual_seed(0), TESTED_BLOCKS * form.stored_bytes
    stored = torch.randint(256, (count,), generator=generator, dtype=torch.uint8, device="cpu")
    true = stored.new_empty(TESTED_BLOCKS * form.block.size)
    form(stored, true)
    derive(
        stored.to(device.torch_device), result := torch.empty_like(true, device=device.torch_device)
    )
    return same_values(*(each.view(form.cast or form.dtype) for each in (true, result.cpu())))


@functools.cache
@in_plain_mode
def _kernel(form: Format, device: Device) -> Kernel | None:
    def build() -> Kernel | None:
        from .gguf_kernel import KINDS

        if form.kind not in KINDS or (form.cast or form.dtype).itemsize not in (2, 4):
            return None
        kernel = _InTriton(form, device)
        return kernel if _gives_true_values(kernel, form, device) else None

    choose: Callable[[], Kernel | None] = device.runtime.pick_kernel(
        triton=build, reference=lambda: None
    )
    return if_it_works(choose, "GGUF weights are slow to dequantise without Triton's kernel ({})")


@functools.cache
def _derive(form: Format, device: Device) -> Derive | None:
    if kernel := _kernel(form, device):
        return kernel
    return form if form.in_torch and _gives_true_values(form, form, device) else None


def dequantised(stored: Source, form: Format, device: Device) -> Derived | None:
    """None if the device cannot give the library's values."""
    if not (derive := _derive(form, device)):
        return None
    size = stored.size // form.stored_bytes * form.block.size
    return Derived(stored, size, derive, device, block=form.block, on_host=True)
