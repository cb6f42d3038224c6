"""Eviction stops for as long as a graph capture lasts, and no longer."""

import ctypes

import aimdo

from .rig import MIB, PAGE, Weights
from .scenario import Without, scenario

INVALIDATED, UNJOINED = 901, 904


def is_evicted_on_request(vbar):
    aimdo.configure(vram_limit=0)
    return vbar.resident_bytes == 0


@scenario(
    Without("error 901", "hip_hooks.c", "code == HIP_CAPTURE_INVALIDATED", "0"),
    vendor="rocm",
    options=[{}, {"unjoined": 1}],
)
def test_capture_that_fails_ends_once(rig):
    vbar, torch = aimdo.VBAR(PAGE), rig.runtime.torch
    stream, host = rig.controls.aimdo_sim_create_stream(), ctypes.create_string_buffer(PAGE)
    rig.fill(vbar)
    error = UNJOINED if rig.state.unjoined else INVALIDATED
    assert torch.torch_begin_capture(stream) == 0
    if error == INVALIDATED:
        assert torch.torch_pin(ctypes.addressof(host), PAGE) != 0
    assert torch.torch_end_capture(stream) == error
    assert not rig.device.is_capturing()

    rig.state.unjoined = 0
    with rig.capture():
        assert torch.torch_end_capture(stream) == error
        assert not is_evicted_on_request(vbar)
    assert is_evicted_on_request(vbar)


@scenario(
    Without("knowing the streams", "device/captures.c", "if (was_counted)", "if (1)"),
    vendor="cuda",
)
def test_capture_outlasts_the_branches_of_its_conditional_nodes(rig):
    vbar, torch = aimdo.VBAR(PAGE), rig.runtime.torch
    branch = rig.controls.aimdo_sim_create_stream()
    rig.fill(vbar)
    with rig.capture():
        assert torch.torch_begin_branch(branch) == torch.torch_end_capture(branch) == 0
        assert not is_evicted_on_request(vbar)
    assert is_evicted_on_request(vbar)


@scenario(vendor="cuda")
def test_capture_outlasts_a_second_start_that_is_refused(rig):
    vbar, torch = aimdo.VBAR(PAGE), rig.runtime.torch
    stream = rig.controls.aimdo_sim_create_stream()
    rig.fill(vbar)
    assert torch.torch_begin_capture(stream) == 0
    assert torch.torch_begin_capture(stream) != 0
    assert not is_evicted_on_request(vbar)
    assert torch.torch_end_capture(stream) == 0
    assert is_evicted_on_request(vbar)


def streams_in_a_graph(rig):
    aimdo.configure(vram_limit=4 * MIB)  # first, since it replaces the plan for the ring
    weights = Weights(rig)
    assert weights.arrive_intact()
    assert weights.arrive_intact_in_a_graph()
    assert weights.arrive_intact()


@scenario(vendor="cuda")
def test_graph_locks_its_weights_as_it_is_captured(rig):
    streams_in_a_graph(rig)


@scenario(
    Without("locking first", "hip_driver.c", "break_captures = true", "break_captures = false"),
    vendor="rocm",
)
def test_graph_has_its_weights_locked_beforehand(rig):
    streams_in_a_graph(rig)
