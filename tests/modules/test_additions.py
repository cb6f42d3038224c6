"""A model stays offloaded as it gains layers and parameters, and when it returns from the CPU."""

import copy
import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import aimdo
from aimdo_core.tensor.offloaded import OffloadedTensor
from support.models import MIB, input_for, plain_and_offloaded, save, stack, streaming

pytestmark = pytest.mark.usefixtures("no_gradients")


def assert_same_and_streaming(plain, model, card):
    x = input_for(plain, card).to(plain[0].weight.dtype)
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).kept_bytes == 0


def append_on_the_device(model, index, layer, device):
    model.append(layer.to(device))


def append_and_move_it(model, index, layer, device):
    model.append(layer)[-1].to(device)


def append_and_move_the_model(model, index, layer, device):
    model.append(layer).to(device)


def append_and_fill(model, index, layer, device):
    model.append(nn.Linear(512, 512, device=device))[-1].load_state_dict(layer.state_dict())


def replace_the_layer(model, index, layer, device):
    model[index] = nn.Sequential(layer.to(device)) if index else layer.to(device)


def replace_the_weight(model, index, layer, device):
    model[index].weight = nn.Parameter(model[index].weight * 0.5)


def move_a_layer_there_and_back(model, index, layer, device):
    model[index].cpu().to(device)


CHANGES = [
    *(append_on_the_device, append_and_move_it, append_and_move_the_model, append_and_fill),
    *(replace_the_layer, replace_the_weight, move_a_layer_there_and_back),
]


@pytest.mark.parametrize("change", CHANGES)
def test_new_weights_never_gather(card, change):
    plain, model = plain_and_offloaded(stack(12), card)
    for index, layer in enumerate(stack(12)):
        change(plain, index, copy.deepcopy(layer), card.device)
        change(model, index, copy.deepcopy(layer), card.device)
        assert aimdo.stats(model).kept_bytes <= MIB
    assert_same_and_streaming(plain, model, card)


class WithBuffer(nn.Module):
    """As layers for GPTQ and the like are."""

    def __init__(self, layer):
        super().__init__()
        self.register_buffer("weight", layer.weight.detach().clone())

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("made_there", [False, True], ids=["moved", "made there"])
def test_buffers_of_new_layers_are_offloaded(card, made_there):
    plain, model = plain_and_offloaded(stack(1), card)
    layers = stack(12).to(card.device if made_there else "cpu")
    for each in (plain, model):
        each.extend(map(WithBuffer, layers)).to(card.device)
    assert aimdo.stats(model).kept_bytes == 0
    assert_same_and_streaming(plain, model, card)


@pytest.mark.parametrize("handle", [int, ctypes.c_void_p, lambda address: {"of": [address]}])
def test_buffer_whose_address_an_extension_may_have_stays_there(card, handle):
    model = plain_and_offloaded(stack(1), card)[1]
    layer = WithBuffer(stack(1)[0].to(card.device))
    address = layer.weight.data_ptr()
    model.append(layer)
    layer.handle = handle(address)
    model(input_for(model, card))
    assert (type(layer.weight), layer.weight.data_ptr()) == (torch.Tensor, address)
    assert aimdo.stats(model).kept_names == ("1.weight",)


def test_masks_of_pruning_are_offloaded(card):
    plain, model = plain_and_offloaded(stack(12), card)
    for layer in (*plain, *model):
        prune.l1_unstructured(layer, "weight", 0.3)
    assert_same_and_streaming(plain, model, card)


@pytest.mark.no_fake_driver
def test_compiled_code_may_make_modules(card):
    plain, model = plain_and_offloaded(stack(2), card)
    x = input_for(plain, card)
    run = torch.compile(lambda x: nn.Sequential(nn.ReLU())(x), fullgraph=True, backend="eager")
    assert torch.equal(run(model(x)), plain(x).relu())


def test_a_few_small_parameters_stay_ordinary_until_there_are_many(card):
    model = plain_and_offloaded(stack(12), card)[1]
    for count, stays in ((4, True), (12, False)):
        for layer in model[:count]:
            layer.adapter = nn.Parameter(torch.ones(64, 256, device=card.device))
        model(input_for(model, card))
        assert (type(model[0].adapter) is nn.Parameter) == stays
        assert aimdo.stats(model).kept_bytes <= MIB // 2


def test_new_parameters_keep_their_identity_and_what_they_share(card):
    model = plain_and_offloaded(stack(12), card)[1]
    memory = torch.zeros(3, 512, 512, device=card.device)
    first, second = nn.Parameter(memory[:2]), nn.Parameter(memory[1:])
    model[0].extra, model[1].extra, model[2].extra = first, second, first
    model(input_for(model, card))
    assert type(first) is OffloadedTensor
    assert model[0].extra is model[2].extra is first
    memory[1] += 1
    del memory
    first[1] += 1
    assert second[0].eq(2).all()


def test_parameter_that_autograd_holds_still_tells_its_holder(card):
    """As DistributedDataParallel hears of gradients."""
    model, heard = plain_and_offloaded(stack(12), card)[1], []
    model.append(stack(1)[0].to(card.device))
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(model[-1].weight).node
        node.register_hook(lambda *_: heard.append(model[-1].weight.grad is not None))
        model(input_for(model, card)).sum().backward()
    assert heard == [True]


@pytest.mark.gpu
def test_new_layer_that_is_left_on_the_cpu_stays_there(card):
    model = plain_and_offloaded(stack(12), card)[1]
    model[0].aside = stack(4)
    model(input_for(model, card))
    assert all(type(each) is nn.Parameter and each.is_cpu for each in model[0].aside.parameters())


@pytest.mark.gpu
def test_parameter_that_a_graph_reads_stays_where_it_is(card):
    plain, model = plain_and_offloaded(stack(4), card, "32MiB")
    x, graph = input_for(plain, card), torch.cuda.CUDAGraph()
    plain.append(stack(1)[0].to(card.device))
    model.append(copy.deepcopy(plain[-1]))(x)
    with torch.cuda.graph(graph):
        output = model(x)
    for name, layer in enumerate(stack(4)):
        model[0].add_module(str(name), layer.to(card.device))
    graph.replay()
    assert type(model[-1].weight) is nn.Parameter
    assert torch.equal(output, plain(x))


def test_restored_part_stays_restored(card):
    model = plain_and_offloaded(stack(12), card)[1]
    aimdo.restore(model[0])
    model.to(card.device)(input_for(model, card))
    assert type(model[0].weight) is nn.Parameter


def test_tensors_in_a_layers_containers_are_counted(card):
    model = aimdo.offload(stack(2))
    scale, zero, table = (torch.ones(MIB // 4, device=card.device) for _ in range(3))
    model[0].meta = {"scale": scale, "again": scale[1:], "shape": (1, 2)}
    model[1].state, model[1].tables = SimpleNamespace(zeros=[zero]), (table,)
    names = {"0.meta.scale", "1.state.zeros.0", "1.tables.0"}
    assert (set(aimdo.stats(model).kept_names), aimdo.stats(model).kept_bytes) == (names, 3 * MIB)


# ---- To the CPU and back ----


@pytest.mark.parametrize("runs_there", [False, True], ids=["waiting", "running there"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["itself", "by a wrapper"])
def test_model_is_offloaded_again_when_it_returns(card, tmp_path, wrapped, runs_there):
    plain = stack(16)
    aimdo.configure(vram_limit="8MiB")
    path = save(plain.state_dict(), tmp_path / "model.safetensors")
    model = aimdo.offload(copy.deepcopy(plain).to("meta"), checkpoint=path)
    moved, plain = nn.ModuleList([model]) if wrapped else model, plain.to(card.device)
    for mode in (torch.no_grad, torch.inference_mode):
        moved.cpu()
        assert aimdo.stats().weight_bytes == 0
        if runs_there:
            model(torch.ones(512))
        with mode():
            moved.to(card.device)
        assert_same_and_streaming(plain, model, card)
    if not runs_there and sys.platform != "win32":
        assert not model[0].weight._weight.source.takes_ram


def test_it_may_return_in_another_dtype_but_a_cast_alone_leaves_it(card):
    plain, model = plain_and_offloaded(stack(24), card)
    assert aimdo.stats(model.cpu().to(torch.float64)).weight_bytes == 0
    model.to(card.device, torch.bfloat16)
    assert_same_and_streaming(plain.bfloat16(), model, card)


def test_it_is_packed_again(card):
    aimdo.configure(vram_limit="4MiB")
    model = aimdo.offload(stack(4, 4 * MIB).bfloat16(), compress=True)
    assert aimdo.stats(model.cpu().to(card.device)).saved_bytes > 0


@pytest.mark.gpu
@pytest.mark.parametrize("place", [(), (0,), ("cuda:0",)])
def test_cuda_offloads_it_again(card, place):
    plain, model = plain_and_offloaded(stack(16), card)
    assert_same_and_streaming(plain, model.to("cpu").cuda(*place), card)


@pytest.mark.parametrize("moved_first", [False, True])
def test_restore_ends_offloading_for_good(card, moved_first):
    model = aimdo.offload(stack(2))
    aimdo.restore(nn.ModuleList([model.cpu() if moved_first else model]))
    assert aimdo.stats(model.cpu().to(card.device)).weight_bytes == 0


def test_model_that_never_returns_is_freed(card):
    reference = weakref.ref(aimdo.offload(stack(2)).cpu())
    gc.collect()
    assert reference() is None


@pytest.mark.no_fake_driver
def test_export_says_what_to_do_and_works_after_that(card):
    plain, model = plain_and_offloaded(stack(12), card)
    x = input_for(plain, card)
    for strict in (False, True):
        with pytest.raises(aimdo.UsageError, match=r"aimdo\.restore"):
            torch.export.export(nn.Sequential(model), (x,), strict=strict)
    assert_same_and_streaming(plain, model, card)
    program = torch.export.export(aimdo.restore(model).to(card.device), (x,))
    assert torch.equal(program.module()(x), plain(x))
