"""`offload` and `restore`, and that an offloaded model still looks like a model."""

import copy
import gc
import inspect
import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, Runner, input_for, plain_and_offloaded, stack


def assert_plain_on_cpu(model):
    assert all(type(p) is nn.Parameter and p.is_cpu for p in model.parameters())
    fresh = stack(len(model))
    assert [set(vars(part)) for part in model.modules()] == [
        set(vars(part)) for part in fresh.modules()
    ]


def test_model_looks_as_if_it_were_on_the_device(card):
    model = stack(4)
    model[0].weight.note = "mine"
    model[1].weight.requires_grad_(False)
    parameters, signature = list(model.parameters()), inspect.signature(model.forward)
    assert aimdo.offload(model) is model
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert all(isinstance(p, nn.Parameter) and p.device == card.device for p in parameters)
    assert (model[0].weight.requires_grad, model[1].weight.requires_grad) == (True, False)
    assert model[0].weight.note == "mine"
    assert inspect.signature(model.forward) == signature
    assert "tensor([[" in repr(model[0].weight)


@pytest.mark.parametrize("undo", [aimdo.restore, lambda model: model.cpu()], ids=["restore", "cpu"])
def test_restore_gives_back_the_same_memory(card, undo):
    model = stack()
    addresses = [layer.weight.data_ptr() for layer in model]
    plain, model = plain_and_offloaded(model, card)
    x = input_for(model, card)
    model(x)
    assert undo(model) is model
    assert_plain_on_cpu(model)
    assert [layer.weight.data_ptr() for layer in model] == addresses
    figures = aimdo.stats()
    assert (figures.weight_bytes, figures.vram_bytes, figures.pinned_host_bytes) == (0, 0, 0)
    assert aimdo.restore(model) is model
    assert torch.equal(aimdo.offload(model)(x), plain(x))


def test_views_and_graphs_outlive_offload_and_restore(card):
    model = stack(4)
    earlier_view = model[0].weight[:2]
    plain, model = plain_and_offloaded(model, card, "2MiB")
    x = input_for(model, card)
    view, graph = model[1].weight[:2], model(x)
    assert torch.equal(graph, plain(x))
    aimdo.restore(model)
    assert_plain_on_cpu(model)
    assert torch.equal(view, plain[1].weight[:2])
    assert torch.equal(earlier_view, model[0].weight[:2])


def test_offloading_twice_changes_nothing(card):
    run = Runner(card)
    run.step()
    assert aimdo.offload(run.model) is run.model
    aimdo.offload(run.model[3])
    assert run.step() == 0
    assert aimdo.stats().weight_bytes == 16 * MIB
    assert_plain_on_cpu(aimdo.restore(run.model))


def test_offloading_again_takes_in_new_layers(card):
    plain, model = plain_and_offloaded(stack(4), card)
    extra = stack(1)[0]
    plain.append(copy.deepcopy(extra).to(card.device))
    aimdo.offload(model.append(extra))
    x = input_for(model, card)
    assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).weight_bytes == 5 * MIB


def test_part_can_be_restored_alone(card):
    plain, model = plain_and_offloaded(stack(4), card)
    x = input_for(model, card)
    model(x)
    aimdo.restore(model[1]).to(card.device)
    assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).weight_bytes == 3 * MIB


def test_pipeline_has_its_modules_offloaded(card):
    pipeline = SimpleNamespace(components={"a": stack(2), "b": stack(3), "tokenizer": object()})
    assert aimdo.offload(pipeline) is pipeline
    assert aimdo.stats(pipeline).weight_bytes == 5 * MIB
    assert_plain_on_cpu(aimdo.restore(pipeline).components["b"])


def test_model_with_only_small_parameters_just_moves(card):
    plain, model = plain_and_offloaded(nn.Linear(8, 8), card)
    x = torch.randn(8, device=card.device)
    assert torch.equal(model(x), plain(x))
    assert aimdo.restore(model).weight.is_cpu


def test_model_built_under_inference_mode(card):
    with torch.inference_mode():
        plain, model = plain_and_offloaded(stack(6), card, "4MiB")
        x = input_for(model, card)
        assert torch.equal(model(x), plain(x))


def test_moving_to_its_own_device_changes_nothing(card):
    run = Runner(card)
    run.step()
    run.model.to(card.device).float()
    assert run.step() == 0


@pytest.mark.gpu
def test_cuda_changes_nothing_and_to_cpu_restores(card):
    run = Runner(card)
    run.step()
    run.model.cuda()
    assert run.step() == 0
    assert_plain_on_cpu(run.model.to("cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_changing_dtype_converts_the_host_copy(card, dtype):
    plain, model = plain_and_offloaded(stack(), card)
    x = input_for(model, card)
    model(x)
    assert torch.equal(model.to(dtype)(x.to(dtype)), plain.to(dtype)(x.to(dtype)))
    assert aimdo.stats(model).weight_bytes == 4 * MIB * dtype.itemsize
    assert aimdo.restore(model)[0].weight.dtype == dtype


def test_state_dict_holds_host_tensors(card):
    plain, model = plain_and_offloaded(stack(), card)
    state = model.state_dict()
    assert type(copy.deepcopy(state)["0.weight"]) is torch.Tensor
    assert state["0.weight"].is_cpu
    assert all(torch.equal(state[k].cpu(), v.cpu()) for k, v in plain.state_dict().items())


@torch.no_grad()
def test_write_to_a_held_state_dict_is_seen(card):
    plain, model = plain_and_offloaded(stack(), card)
    x = input_for(model, card)
    for each in (plain, model):
        state = each.state_dict()
        each(x)
        for tensor in state.values():
            tensor.mul_(0.5)
    assert torch.equal(model(x), plain(x))


@torch.no_grad()
def test_writes_never_reach_the_checkpoint_or_an_earlier_backup(card, tmp_path):
    path = tmp_path / "weights.bin"
    path.write_bytes(bytes(MIB))
    model = stack(2)
    mapped = torch.from_file(str(path), shared=True, size=512 * 512)
    model[0].weight = nn.Parameter(mapped.view(512, 512))
    backup, before = model[1].weight.detach(), model[1].weight.clone()
    state = aimdo.offload(model)[0].state_dict()
    for layer in model:
        layer.weight.fill_(1)
        assert layer.weight.sum() == 512 * 512
    assert state
    assert path.read_bytes() == bytes(MIB)
    assert torch.equal(backup, before)


def test_deep_copy_is_offloaded_and_independent(card):
    plain, model = plain_and_offloaded(stack(), card)
    x = input_for(model, card)
    duplicate = copy.deepcopy(model)
    with torch.no_grad():
        model[0].weight.zero_()
        assert torch.equal(duplicate(x), plain(x))
        assert torch.equal(copy.deepcopy(model[1])(x), plain[1](x))
    assert aimdo.stats(duplicate).weight_bytes == aimdo.stats(model).weight_bytes == 16 * MIB
    assert_plain_on_cpu(aimdo.restore(duplicate))


def test_saved_model_does_not_need_aimdo(card):
    plain, model = plain_and_offloaded(stack(4), card)
    file = io.BytesIO()
    torch.save(model, file)
    assert b"aimdo" not in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, weights_only=False).to(card.device)
    x = input_for(model, card)
    assert torch.equal(loaded(x), plain(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "model.safetensors", "torch.nn.Module"),
        (lambda: nn.Linear(512, 512, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(512), "lazy"),
    ],
)
def test_unusable_target_is_refused(card, build, message):
    with pytest.raises(aimdo.AimdoError, match=message):
        aimdo.offload(build())


def test_what_stays_is_named_in_the_figures_and_warned_of_once(card, caplog):
    model = stack(2)
    model.register_buffer("table", torch.zeros(4 * MIB))
    model.phases = nn.Parameter(torch.ones(MIB // 8, dtype=torch.complex64))
    assert aimdo.stats(model).kept_names == ()
    for _ in range(2):
        aimdo.offload(model)
    assert caplog.text.count("stay on the device, such as 'table'") == 1
    assert type(model.phases) is nn.Parameter
    for figures in (aimdo.stats(model), aimdo.stats()):
        assert (figures.kept_names, figures.kept_bytes) == (("table", "phases"), 17 * MIB)
    aimdo.restore(model)
    assert aimdo.stats().kept_names == ()


def test_moving_to_its_own_device_leaves_graphs_and_attributes_alone(card):
    plain, model = plain_and_offloaded(stack(2), card)
    model[0].weight.note = "mine"
    x = input_for(model, card)
    outputs = [each(x).sum() for each in (plain, model)]
    model.to(card.device)
    for output in outputs:
        output.backward()
    assert model[0].weight.note == "mine"
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)


def test_removed_layer_gives_its_memory_back(card):
    plain, model = plain_and_offloaded(stack(8), card, None)
    x = input_for(model, card)
    with torch.no_grad():
        model(x)
        del model[2:6], plain[2:6]
        gc.collect()
        assert torch.equal(model(x), plain(x))
    assert aimdo.stats().weight_bytes == aimdo.stats().vram_bytes == 4 * MIB
