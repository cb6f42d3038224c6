"""The page-locked stacks from which kernels read the experts that miss the cache."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import aimdo
from drivers.rig import MIB

from .scenario import scenario

STACK_BYTES, EXPERT_BYTES = 200 * MIB + 12, MIB + 4


def check_device_reads_a_stack_in_place(rig):
    import torch

    from aimdo_core.experts.locked_copy import lock_source
    from aimdo_core.sources.ram import Ram

    stack, vbar = torch.zeros(STACK_BYTES, dtype=torch.uint8), aimdo.VBAR(EXPERT_BYTES)
    experts = {begin: os.urandom(EXPERT_BYTES) for begin in (0, STACK_BYTES - EXPERT_BYTES)}
    for begin, content in experts.items():
        stack[begin:][:EXPERT_BYTES] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    rig.fill(vbar)
    used, lockable = rig.used_bytes, rig.device.lockable_bytes()
    with ThreadPoolExecutor(2) as workers:
        locked = lock_source(rig.device, Ram(stack), workers)
    assert rig.device.lockable_bytes() <= lockable - STACK_BYTES
    assert rig.used_bytes == used

    for begin, content in experts.items():
        # HIP is not asked: a kernel goes straight through the GPU's page table.
        rig.copy_as_a_kernel(vbar.address, locked.address + begin, EXPERT_BYTES)
        assert rig.hip.read(vbar.address, EXPERT_BYTES) == content
    del locked
    gc.collect()
    aimdo.stats()  # which runs the finalisers
    assert rig.device.lockable_bytes() == lockable


@scenario()
def test_with_shared_virtual_memory(rig):
    check_device_reads_a_stack_in_place(rig)


@scenario(HSA_USE_SVM="0")
def test_without_shared_virtual_memory(rig):
    check_device_reads_a_stack_in_place(rig)
