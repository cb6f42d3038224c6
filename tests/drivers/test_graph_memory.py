"""What a graph allocates from a stream-ordered pool has no memory until its first launch."""

import ctypes

import aimdo

from .rig import MIB
from .scenario import Without, scenario

MACHINE = {"vendor": "cuda", "AIMDO_SIM_VRAM": "64MiB", "AIMDO_HEADROOM": "4MiB"}
OUT_OF_MEMORY = 2


def recorded(rig, *steps):
    """A graph each of whose steps allocates tensors of those MiB, and then frees them."""
    library, torch = rig.library, rig.runtime.torch
    stream = rig.controls.aimdo_sim_create_stream()
    graph = library.create("graph_create", rig.device.handle)
    library.check(library.aimdo_graph_begin_recording(graph))
    assert torch.torch_begin_capture(stream) == 0
    for sizes in steps:
        addresses = [ctypes.c_uint64() for _ in sizes]
        for address, size in zip(addresses, sizes, strict=True):
            assert torch.torch_allocate(ctypes.byref(address), size * MIB, 1, stream) == 0
        for address in reversed(addresses):
            assert torch.torch_free(address, 1, stream) == 0
    assert torch.torch_end_capture(stream) == 0
    library.aimdo_graph_end_recording(graph)
    return graph


def room_for_weights(rig):
    with aimdo.VBAR(64 * MIB) as vbar:
        rig.poll()
        return rig.fill(vbar) // MIB


@scenario(
    Without(
        "counting a graph",
        "allocator/pressure.c",
        "device && graph_memory_is",
        "0 && graph_memory_is",
    ),
    **MACHINE,
)
def test_capture_evicts_for_the_most_that_it_holds_at_once(rig):
    vbar = aimdo.VBAR(64 * MIB)
    before = rig.fill(vbar)
    recorded(rig, [8], [4, 8, 4], [6, 6])
    assert vbar.resident_bytes == before - 16 * MIB


@scenario(**MACHINE)
def test_room_is_kept_until_each_graph_is_launched_or_closed(rig):
    library, room = rig.library, room_for_weights(rig)
    large, small = recorded(rig, [20]), recorded(rig, [8])
    assert room_for_weights(rig) == room - 20
    library.check(library.aimdo_graph_close(large))
    assert room_for_weights(rig) == room - 8
    library.check(library.aimdo_graph_begin_launch(small, None))
    assert rig.runtime.torch.torch_launch_graph(8 * MIB) == 0
    library.check(library.aimdo_graph_end_launch(small, None))
    assert room_for_weights(rig) == room - 8
    rig.controls.fake_free(8 * MIB)
    assert room_for_weights(rig) == room


@scenario(
    Without("a second launch", "cuda_hooks.c", "if (code != DRIVER_OUT_OF_MEMORY)", "if (1)"),
    Without("evicting all", "allocator/pressure.c", "{ordinal, all,", "{ordinal, all / 4,"),
    **MACHINE,
)
def test_launch_that_finds_no_memory_is_given_it(rig):
    vbar, launch = aimdo.VBAR(64 * MIB), rig.runtime.torch.torch_launch_graph
    before = rig.fill(vbar)
    assert launch(2 * MIB) == 0
    assert vbar.resident_bytes == before
    assert launch(40 * MIB) == 0
    assert launch(40 * MIB) == OUT_OF_MEMORY


@scenario(vendor="cuda")
def test_tensor_of_a_graph_that_is_never_launched_can_be_freed(rig):
    torch, stream = rig.runtime.torch, rig.controls.aimdo_sim_create_stream()
    address = ctypes.c_uint64()
    assert not rig.device.is_capturing()
    assert torch.torch_begin_capture(stream) == 0
    assert torch.torch_allocate(ctypes.byref(address), MIB, 1, stream) == 0
    assert torch.torch_end_capture(stream) == 0
    assert torch.torch_free(address, 1, None) == 0
    assert torch.torch_free(address, 1, None) != 0
