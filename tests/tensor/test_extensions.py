"""Layers that hand their buffers, or their own kind of parameter, to compiled code."""

import ctypes
from pathlib import Path

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, plain_and_offloaded
from support.spilling import Skips, agree, in_ram, random_input

pytestmark = [pytest.mark.no_fake_driver, pytest.mark.slow_without_gpu]


class Tagged(nn.Parameter):
    pass


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    from torch.utils import cpp_extension

    source, folder = Path(__file__).with_name("extension.cpp"), tmp_path_factory.mktemp("built")
    return cpp_extension.load("pointers", [str(source)], ["-O0"], build_directory=str(folder))


class Layer(nn.Module):
    def __init__(self, read, as_buffer=True, dtype=torch.float32):
        super().__init__()
        values, self.read, self.calls = (torch.randn(512, 512) * 9).to(dtype), read, 0
        if as_buffer:
            self.register_buffer("weight", values)
        else:
            self.weight = Tagged(values, requires_grad=False)

    def forward(self, x):
        self.calls += 1
        return (x @ self.read(self).float() / 200).tanh()


class Fused(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.part = Layer(*arguments)

    def forward(self, x):
        return Layer.forward(self.part, x)


def run_both(card, build, prepare=lambda model: None):
    plain, model = plain_and_offloaded(nn.Sequential(*(build() for _ in range(12))), card)
    x = torch.randn(2, 512, device=card.device)
    for each in (plain, model):
        prepare(each)
    for _ in range(5):
        assert torch.equal(model(x), plain(x))
    return aimdo.stats(model)


@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("kind", [Layer, Fused])
def test_extension_that_only_reads_streams(card, native, kind, as_buffer):
    def read(layer):
        return native.read_const(layer.weight[:256]).repeat(2, 1)

    figures = run_both(card, lambda: kind(read, as_buffer))
    assert (figures.weight_bytes, figures.kept_bytes) == (12 * MIB, 0)


@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("kind", [Layer, Fused])
def test_extension_that_writes_has_its_tensor_stay(card, native, kind, as_buffer, caplog):
    def read(layer):
        native.halve(layer.weight)
        return layer.weight.data

    assert run_both(card, lambda: kind(read, as_buffer)).kept_bytes == 12 * MIB
    assert caplog.text.count("native code has their addresses") == 1


def test_extension_that_only_later_calls_use(card, native):
    def read(layer):
        return native.read(layer.weight) if layer.calls > 2 else layer.weight

    assert run_both(card, lambda: Layer(read)).kept_bytes == 0


@pytest.mark.parametrize("as_buffer", [True, False])
def test_extension_that_only_later_calls_let_write(card, native, as_buffer):
    def read(layer):
        if layer.calls == 3:
            native.halve(layer.weight)
        return layer.weight.data

    assert run_both(card, lambda: Layer(read, as_buffer)).kept_bytes == 12 * MIB


def test_extension_may_read_a_state_dict_but_not_write_to_it(card, native):
    plain, model = plain_and_offloaded(nn.Linear(512, 512), card)
    weight = model.state_dict()["weight"]
    with pytest.raises(RuntimeError, match="pointer"):
        native.halve(weight)
    assert torch.equal(native.read_const(weight), plain.weight.cpu())


@pytest.mark.parametrize("in_first_call", [True, False])
def test_extension_may_keep_the_pointer(card, native, in_first_call):
    def read(layer):
        if not hasattr(layer, "handle"):
            layer.handle = native.keep(layer.weight)
        return layer.handle

    def prepare(model):
        for layer in () if in_first_call else model:
            read(layer)

    assert run_both(card, lambda: Layer(read), prepare).kept_bytes == 12 * MIB


@pytest.mark.spills
@pytest.mark.usefixtures("large_units")
@torch.no_grad()
def test_extension_reads_and_writes_tensors_that_spill(card, native):
    """`add_later` takes a pointer, and uses it after operators that leave no room.
    `halve_after` does so after a custom operator, for which Python's calls bring a tensor back."""

    def visit(kept):
        places.append([in_ram(card, each) for each in kept])
        native.add_later(kept[-1], 8)
        native.add_later(kept[0], 8)
        for index in range(len(kept)):
            native.halve(kept[index])
            native.halve_after(kept[index - 1], "aimdo_extension_test::bump")
            kept[index] = native.read(kept[index])

    places = []
    with torch.library._scoped_library("aimdo_extension_test", "DEF") as library:
        library.define("bump(Tensor x) -> ()")
        library.impl("bump", lambda x: (x.add_(1), None)[1], "CompositeExplicitAutograd")
        agree(card, random_input(card), Skips(visit=visit))
    assert sum(places[-1]) >= 4


@pytest.mark.sim
@pytest.mark.parametrize(
    ("dtype", "writes_from", "kept"),
    [
        (torch.int32, 99, 0),
        (torch.int32, 1, 12 * MIB),
        (torch.int32, 3, 12 * MIB),
        (torch.float32, 3, 12 * MIB),
    ],
)
def test_pointer_that_python_takes_as_triton_does(card, dtype, writes_from, kept):
    def read(layer):
        address, values = layer.weight.data_ptr(), torch.empty(512, 512, dtype=dtype)
        if layer.calls >= writes_from:
            ctypes.memset(address + 4096 * layer.calls, 0, 4096)
        ctypes.memmove(values.data_ptr(), address, MIB)
        return values

    assert run_both(card, lambda: Layer(read, dtype=dtype)).kept_bytes == kept
