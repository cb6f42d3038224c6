"""comfy_aimdo.torch: tensors that outlive what they lie in, and the ways to name a device."""

import ctypes
import gc

import pytest
import torch
from comfy_aimdo import control
from comfy_aimdo.host_buffer import HostBuffer
from comfy_aimdo.model_vbar import vbar_fault, vbar_unpin
from comfy_aimdo.torch import aimdo_to_tensor, get_tensor_from_raw_ptr, hostbuf_to_tensor
from comfy_aimdo.vram_buffer import VRAMBuffer

from aimdo_core.base import background
from support.outliving import assert_cut_off

from .machine import MIB, PAGE
from .test_buffers import LINUX, resident_kib

WRAPPERS = {
    "allocation": aimdo_to_tensor,
    "pointer": lambda span, device: get_tensor_from_raw_ptr(span[1], span[2], device),
    "tuple without an owner": lambda span, device: aimdo_to_tensor((None, *span[1:]), device),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def collect():
    gc.collect()
    background.catch_up()


def ours_in_vram(machine):
    collect()
    return machine.card.context.info().held_bytes


@each_wrapper
@pytest.mark.parametrize("deinit", [False, True])
def test_vram_buffer_lasts_as_long_as_a_view_of_it(machine, wrap, deinit):
    span = VRAMBuffer(PAGE, machine.index).get(MIB, offset=512)
    view = wrap(span, machine.device).fill_(1)[1024:].view(2, -1)
    del span
    if deinit:
        control.deinit()
    assert ours_in_vram(machine) > 0
    assert view.sum() == MIB - 1024
    del view
    assert ours_in_vram(machine) == 0


@each_wrapper
@pytest.mark.parametrize("end", ["collected", "in a cycle", "closed", "deinit"])
def test_vbar_goes_on_time_and_its_cached_views_do_not_crash(machine, wrap, end):
    vbar = machine.vbar(2)
    vbar.alloc(PAGE - 512)
    span = vbar.alloc(MIB)  # across two pages
    vbar_fault(span)
    view = wrap(span, machine.device).fill_(1)[1024:].view(2, -1)
    vbar_unpin(span)
    vbar.myself = vbar if end == "in a cycle" else None
    if end == "closed":
        vbar.close()
    elif end == "deinit":
        control.deinit()
    else:
        del vbar, span
    assert ours_in_vram(machine) == 0
    assert_cut_off(view, 1)


def test_vbar_whose_callback_holds_its_tensors_is_collected(machine):
    class Cache:
        def __init__(self):
            self.vbar = machine.vbar(1, self.save)
            vbar_fault(span := self.vbar.alloc(MIB))
            self.keys = aimdo_to_tensor(span, machine.device)

        def save(self, offset, size):
            self.keys.cpu()

    Cache()
    assert ours_in_vram(machine) == 0


def test_closing_does_not_read_evicted_views(machine):
    vbar = machine.vbar(2)
    spans = [vbar.alloc(PAGE - 512), vbar.alloc(MIB)]
    for span in spans:
        vbar_fault(span), vbar_unpin(span)
    kept, partly_evicted = (aimdo_to_tensor((vbar, at, MIB), machine.device) for _, at, _ in spans)
    kept.fill_(1), partly_evicted.fill_(2)
    assert vbar.free_memory(1) == PAGE
    vbar.close()
    assert_cut_off(kept, 1)


def test_span_of_a_closed_vbar_is_refused(machine):
    vbar = machine.vbar(1)
    span = vbar.alloc(MIB)
    vbar.close()
    with pytest.raises(RuntimeError, match="closed"):
        aimdo_to_tensor(span, machine.device)


def test_any_name_of_the_device_will_do(machine):
    span = VRAMBuffer(PAGE, machine.index).get(MIB)
    aimdo_to_tensor(span, machine.device).fill_(1)
    names = ["cuda", f"cuda:{machine.index}", machine.index, torch.device("cuda"), machine.device]
    torchs = torch.ones(MIB, dtype=torch.uint8, device=machine.card.device)
    for name in names:
        tensors = [wrap(span, name) for wrap in WRAPPERS.values()]
        tensors.append(get_tensor_from_raw_ptr(torchs.data_ptr(), MIB, name))
        assert {(tensor.device, int(tensor.sum())) for tensor in tensors} == {(torchs.device, MIB)}


def test_host_pointer_gives_a_cpu_tensor(machine):
    memory = ctypes.create_string_buffer(b"\1\2\3")
    assert get_tensor_from_raw_ptr(ctypes.addressof(memory), 3, "cpu").tolist() == [1, 2, 3]


@pytest.mark.parametrize("size", [0, MIB])
def test_view_keeps_its_values_when_its_host_buffer_is_truncated(machine, size):
    buffer = HostBuffer(MIB, 0, 8 * MIB)
    buffer.extend(4 * MIB)
    view = hostbuf_to_tensor(buffer).fill_(1)[MIB:]
    buffer.truncate(size)
    assert (buffer.size, view.sum()) == (size, 4 * MIB)
    del buffer
    control.deinit(), collect()
    assert view.sum() == 4 * MIB


@pytest.mark.sim(machines=LINUX)
def test_truncated_ram_goes_back_as_its_tensors_go(machine):
    """Layer by layer from the end, as ComfyUI does it."""
    buffer, layers = HostBuffer(0, 0, 1 << 30), []
    for start in range(0, 12 * MIB, 4 * MIB):
        buffer.extend(4 * MIB, register=False)
        layers.append(hostbuf_to_tensor(buffer)[start:].fill_(1))
    base = buffer.get_raw_address()
    buffer.truncate(4 * MIB)
    for kib in (12 << 10, 8 << 10, 4 << 10):
        background.catch_up()
        assert resident_kib(base) == kib
        assert layers.pop().sum() == 4 * MIB


def test_ram_that_was_truncated_and_is_in_use_again_stays(machine):
    buffer = HostBuffer(4 * MIB)
    old = hostbuf_to_tensor(buffer)
    buffer.truncate(0)
    ctypes.memset(buffer.extend(2 * MIB), 3, 2 * MIB)
    del old
    collect()
    assert hostbuf_to_tensor(buffer).sum() == 6 * MIB
