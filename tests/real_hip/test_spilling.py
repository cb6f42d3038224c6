"""Allocations overflow into RAM that HIP gives, and tensors move there."""

import os

from drivers import test_spilling as shared
from drivers.rig import MIB

from .scenario import VRAM_BYTES, scenario


@scenario()
def test_tensors_overflow_and_move(rig):
    shared.check_tensor_moves_to_ram_and_back(rig)
    size, content = VRAM_BYTES // 8, os.urandom(MIB)
    rig.library.aimdo_thread_set_in_call(False)
    while shared.allocate(rig, size, shared.NATIVE):
        pass
    for route in (shared.NATIVE, shared.ASYNC):
        shared.begin_call(rig)
        assert route == shared.ASYNC or shared.allocate(rig, size, route) is None
        address = shared.allocate(rig, size, route)
        assert shared.is_in_ram(rig, address)
        rig.hip.write(address + size - MIB, content)
        assert rig.hip.read(address + size - MIB, MIB) == content
        shared.free(rig, address, route)
    assert (shared.spilled(rig).lent_bytes, rig.warnings) == (0, [])


@scenario(AIMDO_HEADROOM="0")
def test_pages_pass_between_tensors(rig):
    unit = 32 * MIB
    shared.begin_call(rig)
    rig.hip.write(rig.hip.make("hipMalloc", MIB), bytes(MIB))  # HIP takes memory at its first copy
    rig.hip.make("hipMalloc", VRAM_BYTES - rig.used_bytes - 9 * unit - unit // 2)
    for route in (shared.NATIVE, shared.ASYNC):
        shared.check_pages_pass_between_tensors(rig, route, unit)
