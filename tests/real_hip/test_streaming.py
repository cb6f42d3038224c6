"""Weights that have no room, in passes and in graphs."""

import ctypes
import os
import tempfile
from pathlib import Path

import aimdo
from aimdo_core.memory.file import File
from drivers.hip_calls import LongKernel
from drivers.hip_tensors import NativeTensor
from drivers.rig import MIB, PAGE, Weights
from drivers.test_locking import stream_in_passes

from .scenario import scenario

RING_BYTES = 4 * MIB
# What HIP may take for the queues and arguments of new streams and graphs.
SLACK_BYTES = 4 * MIB


def used_at_start(rig):
    assert rig.device.virtual_memory
    return rig.used_bytes


def check_only_the_ring_is_held(rig, before):
    assert RING_BYTES <= rig.used_bytes - before <= RING_BYTES + SLACK_BYTES


@scenario()
def test_weights_of_odd_sizes_stream_to_two_streams(rig):
    sizes = [MIB + 1, 100, MIB - 3, 4097, 2 * MIB - 5, MIB, MIB // 2 + 7, MIB + 4095]
    hosts = [ctypes.create_string_buffer(os.urandom(size), size) for size in sizes]
    before, weights = used_at_start(rig), Weights(rig, hosts=hosts)
    for stream in [None, rig.create_stream()] * 2:
        assert weights.arrive_intact(2, stream)
    assert weights.locked_bytes > 6 * MIB
    check_only_the_ring_is_held(rig, before)
    assert rig.warnings == []


test_without_shared_virtual_memory = scenario(HSA_USE_SVM="0")(
    test_weights_of_odd_sizes_stream_to_two_streams
)


@scenario()
def test_weights_of_a_file_stream_from_locked_copies(rig):
    hosts = [ctypes.create_string_buffer(os.urandom(MIB), MIB) for _ in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights")
        path.write_bytes(b"".join(hosts))
        before = used_at_start(rig)
        opened = File(rig.library, path)
        weights = Weights(rig, hosts=hosts, file=opened)
        stream_in_passes(rig, weights, 3)
        assert weights.locked_bytes == 8 * MIB
        assert weights.arrive_intact(2, rig.create_stream())
    check_only_the_ring_is_held(rig, before)


@scenario()
def test_steady_streaming_runs_ahead_of_a_kernel_and_overwrites_nothing(rig):
    before, weights = used_at_start(rig), Weights(rig)
    assert weights.arrive_intact(3)
    seen = []
    with LongKernel(rig) as kernel:
        assert kernel.lets_pass(lambda: seen.extend(weights.queue_reads(None)))
        assert not any(seen[-1].raw)
    assert weights.match(seen, None)
    check_only_the_ring_is_held(rig, before)


@scenario()
def test_graph_streams_its_weights(rig):
    aimdo.configure(vram_limit=RING_BYTES)
    before, weights = used_at_start(rig), Weights(rig)
    assert weights.arrive_intact()
    assert weights.arrive_intact_in_a_graph()
    check_only_the_ring_is_held(rig, before)
    assert weights.arrive_intact()


@scenario()
def test_graph_is_replayed_after_its_weights_gave_way(rig):
    weights = Weights(rig, streaming=False)

    def take_their_room():
        before, half = rig.used_bytes, rig.device.free_bytes() // 2
        tensors = [NativeTensor(rig.runtime.torch, half) for _ in range(2)]
        assert weights.vbar.resident_bytes == 0
        for tensor in tensors:
            tensor.free()
        assert rig.used_bytes == before - weights.vbar.size
        rig.poll()
        weights.vbar.prioritize()

    assert weights.arrive_intact()
    assert weights.arrive_intact_in_a_graph(between_launches=take_their_room)
    assert weights.vbar.resident_bytes == weights.vbar.size


@scenario()
def test_nothing_is_evicted_until_a_capture_has_failed(rig):
    vbar, torch, stream = aimdo.VBAR(PAGE), rig.runtime.torch, rig.create_stream()
    rig.fill(vbar)
    rig.hip.write(vbar.address, b"bytes")
    full = rig.used_bytes
    assert torch.torch_begin_capture(stream) == 0
    aimdo.configure(vram_limit=0)
    assert rig.used_bytes == full
    assert rig.hip.code_of("hipDeviceSynchronize") != 0
    assert torch.torch_end_capture(stream) != 0
    assert rig.hip.read(vbar.address, 5) == b"bytes"
    rig.poll()
    assert rig.used_bytes == full - PAGE
