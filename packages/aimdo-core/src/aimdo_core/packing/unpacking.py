"""Packed bytes, and the ways to unpack them."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

from aimdo_core.base.errors import warn_once
from aimdo_core.base.interrupts import Result
from aimdo_core.device.device import Device
from aimdo_core.torch_compat.current_device import on_gpu
from aimdo_core.torch_compat.internals import current_device_getter
from aimdo_core.torch_compat.plain_mode import in_plain_mode
from aimdo_core.torch_compat.plain_tensors import bytes_at
from aimdo_core.torch_compat.triton_support import REMEDY, require_triton, summary_of

from . import format as layout


class Unpack(NamedTuple):
    """For weights of one shape."""

    launch: layout.Launch
    prepare: layout.Prepare


Unpacker = Callable[[layout.Shape], Unpack]


class Packed:
    def __init__(self, data: torch.Tensor, shape: layout.Shape, unpacker: Unpacker) -> None:
        """`data` is one or more rows of that shape."""
        self.data, self.shape, self.rows = data, shape, len(data) // shape.size
        one = unpacker(shape)
        self.unpack, self.prepare = (
            one if self.rows == 1 else _by_rows(one.launch, shape, self.rows)
        )
        self.unpacked_bytes = self.rows * shape.blocks * layout.BLOCK_BYTES

    def unpacked_on(self, device: Device) -> torch.Tensor:
        source = self.data.to(device.torch_device)
        unpacked = source.new_empty(self.unpacked_bytes)
        self.unpack(source.data_ptr(), unpacked.data_ptr(), device.current_stream())
        return unpacked

    def unpacked_on_host(self) -> torch.Tensor:
        unpacked = self.data.new_empty(self.unpacked_bytes)
        for packed, raw in zip(self.data.chunk(self.rows), unpacked.chunk(self.rows), strict=True):
            layout.unpack(packed, self.shape, raw)
        return unpacked


def _unprepared(launch: layout.Launch) -> Unpack:
    return Unpack(launch, partial(partial, launch))


def _by_rows(unpack: layout.Launch, shape: layout.Shape, rows: int) -> Unpack:
    size = shape.blocks * layout.BLOCK_BYTES
    return _unprepared(
        lambda source, target, stream: [
            unpack(source + row * shape.size, target + row * size, stream) for row in range(rows)
        ]
    )


def _in_torch(shape: layout.Shape) -> Unpack:
    """For a device whose addresses are the host's."""
    cpu, size = torch.device("cpu"), shape.blocks * layout.BLOCK_BYTES

    @in_plain_mode
    def unpack(source: int, target: int, stream: int) -> None:
        unpacked = torch.empty(size, dtype=torch.uint8, device=cpu)  # the target may be skewed
        layout.unpack(bytes_at(source, shape.size, cpu), shape, unpacked)
        bytes_at(target, size, cpu).copy_(unpacked)

    return _unprepared(unpack)


def _in_triton(device: Device, example: torch.Tensor, shape: layout.Shape) -> Unpacker:
    require_triton(device.torch_device)
    from .kernel import launcher

    ordinal, current = device.ordinal, current_device_getter()
    source = example.to(device.torch_device)
    unpacked = source.new_empty(shape.blocks * layout.BLOCK_BYTES)
    bind = on_gpu(ordinal, lambda: launcher(shape, source.data_ptr(), unpacked.data_ptr()))

    def unpacker(shape: layout.Shape) -> Unpack:
        prepare = bind(shape)

        def unpack(source: int, target: int, stream: int) -> object:
            launch = prepare(source, target, stream)
            return launch() if current() == ordinal else on_gpu(ordinal, launch)

        return Unpack(unpack, prepare)

    return unpacker


def hard_example() -> torch.Tensor:
    """Every bit pattern, as escapes that are dense and that are sparse; and an odd last block."""
    every = torch.arange(1 << 16, dtype=torch.int32, device="cpu")
    mixed = (every * 25033) & 0xFFFF
    values = torch.cat([every, mixed & 0xBBFF | 0x3800, mixed, every[:512]])
    return values.to(torch.int16).view(torch.uint8)


def if_it_works(build: Callable[[], Result], warning: str) -> Result | None:
    """`build` makes and tests some kernels. `warning` has a place for the reason."""
    try:
        return build()
    except torch.OutOfMemoryError:  # no fault of the kernels', and not to be remembered
        raise
    except Exception as error:  # Triton's compilers fail in many ways
        remedy = REMEDY
        if isinstance(error, ImportError):
            remedy = "Install triton; on Windows, triton-windows."
        warn_once(f"{warning.format(summary_of(error))}. {remedy}")
        return None


@cache
def unpacker_for(device: Device) -> Unpacker | None:
    """Tested, since a compiler that is wrong for this GPU must not change a result."""
    raw = hard_example()
    example = layout.pack(raw, 2 * len(raw), 1024)
    assert example

    def build() -> Unpacker:
        make: Callable[[], Unpacker] = device.runtime.pick_kernel(
            triton=lambda: _in_triton(device, *example), reference=lambda: _in_torch
        )
        if not torch.equal(Packed(*example, unpacker := make()).unpacked_on(device).cpu(), raw):
            raise RuntimeError("it gave wrong bytes in a test")
        return unpacker

    return if_it_works(
        build,
        "packing needs a Triton kernel, which cannot run here ({}), so weights stream unpacked",
    )
