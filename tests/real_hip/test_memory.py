"""Eviction, refill, and the hooks of torch's three allocators."""

import ctypes
import os

import aimdo
from drivers import test_hip_frees as shared
from drivers.hip_tensors import AsyncTensor, ExpandableTensor, NativeTensor
from drivers.rig import GIB, MIB, PAGE, Weights

from .scenario import HEADROOM_BYTES, VRAM_BYTES, scenario

POOL_RESERVED_CURRENT = 5
# HIP 7 keeps one when it is trimmed.
POOL_CHUNK_BYTES = 32 * MIB

test_frees = scenario()(shared.test_memory_that_torch_frees_comes_back_to_the_weights)


@scenario()
def test_pool_never_runs_out(rig):
    shared.test_pool_never_runs_out_while_weights_could_give_way(rig)
    assert rig.controls.gpu_refusal_count() == 0 or rig.hip.release < (7, 0)


@scenario()
def test_evictions_and_refills_lose_neither_memory_nor_bytes(rig):
    weights, stream = Weights(rig, count=4, streaming=False), rig.create_stream()
    assert rig.device.virtual_memory
    assert weights.arrive_intact(2, stream)
    full = rig.used_bytes
    for _ in range(25):
        rig.evict(weights.vbar)
        assert rig.used_bytes == full - 4 * PAGE
        weights.vbar.prioritize()
        assert weights.arrive_intact(1, stream)
        assert rig.used_bytes == full
    weights.vbar.close()
    assert rig.used_bytes == full - 4 * PAGE
    assert rig.warnings == []


def pool_reserved_bytes(hip):
    pool, value = hip.make("hipDeviceGetMemPool", hip.ordinal), ctypes.c_uint64()
    hip.call("hipMemPoolGetAttribute", pool, POOL_RESERVED_CURRENT, ctypes.byref(value))
    return value.value


def check_weights_give_way_and_return(rig, kind):
    vbar, size, content = aimdo.VBAR(GIB), 256 * MIB, os.urandom(MIB)
    held = rig.fill(vbar)
    assert abs(VRAM_BYTES - HEADROOM_BYTES - rig.used_bytes) <= vbar.page_size
    rig.hip.write(vbar.address, content)
    for _ in range(2):
        tensor = kind(rig.runtime.torch, size)
        assert 0 < vbar.resident_bytes <= held - size + vbar.page_size
        assert vbar.resident_bytes + size <= rig.used_bytes <= VRAM_BYTES - HEADROOM_BYTES + PAGE
        rig.hip.write(tensor.address + size - MIB, content[::-1])
        assert rig.hip.read(tensor.address + size - MIB, MIB) == content[::-1]
        tensor.free()
        rig.poll()
        kept = pool_reserved_bytes(rig.hip)
        assert kept <= POOL_CHUNK_BYTES
        assert rig.fill(vbar) == held - kept
    assert rig.hip.read(vbar.address, MIB) == content
    assert rig.warnings == []


@scenario()
def test_native_allocator(rig):
    check_weights_give_way_and_return(rig, NativeTensor)


@scenario()
def test_async_pool(rig):
    check_weights_give_way_and_return(rig, AsyncTensor)


@scenario()
def test_expandable_segments(rig):
    check_weights_give_way_and_return(rig, ExpandableTensor)
