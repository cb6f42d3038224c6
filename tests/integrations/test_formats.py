"""Quantised models, loaded by their libraries and then offloaded."""

import copy
import functools
import io
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import aimdo
from aimdo_core.tensor import dispatch
from formats import NF4, QUANTISED, bitsandbytes, kept_weights, logits
from support.models import MIB, streaming

pytestmark = pytest.mark.usefixtures("no_cpu_repacking")


def uploaded_by(run, model):
    before = aimdo.stats(model).uploaded_bytes
    run()
    return aimdo.stats(model).uploaded_bytes - before


@pytest.mark.parametrize("name", QUANTISED)
@torch.no_grad()
def test_format_streams_and_then_fits(card, tmp_path, name):
    published = QUANTISED[name](tmp_path)
    plain = published.on_device(card)
    expected = published.call(plain, card.device)
    assert expected.isfinite().all()

    def run():
        assert torch.equal(published.call(model, card.device), expected)

    aimdo.configure(vram_limit="4MiB")
    model = aimdo.offload(published.load_plain())
    with streaming(model):
        for _ in range(3):
            uploaded = uploaded_by(run, model)
    figures = aimdo.stats(model)
    assert not kept_weights(model)
    assert 0 < uploaded < 1.2 * figures.weight_bytes  # however many operators read a weight
    assert aimdo.stats().vram_bytes <= 4 * MIB
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert isinstance(ours, type(theirs))
        assert (ours.device, ours.dtype, ours.shape) == (theirs.device, theirs.dtype, theirs.shape)

    aimdo.configure(vram_limit=None)
    assert [uploaded_by(run, model) for _ in range(4)][-1] == 0
    ours, theirs = model.state_dict(), plain.state_dict()
    assert ours.keys() == theirs.keys()
    if "gguf" not in name:  # whose parameters cannot be pickled at all
        torch.save(ours, file := io.BytesIO())
        assert b"aimdo" not in file.getvalue()
    for key, tensor in theirs.items():
        pair = (torch.Tensor._make_subclass(torch.Tensor, t).cpu() for t in (ours[key], tensor))
        assert torch.equal(*(each.reshape(-1).view(torch.uint8) for each in pair))

    del ours
    aimdo.restore(model)
    assert aimdo.stats().weight_bytes == 0
    assert list(map(type, model.parameters())) == list(map(type, plain.parameters()))
    aimdo.offload(model)
    run()


@pytest.mark.parametrize("name", ["w4a16", "int8", "layerwise_fp8"])
@torch.no_grad()
def test_model_that_has_run_already(card, tmp_path, name):
    published = QUANTISED[name](tmp_path)
    model = published.on_device(card)
    expected = published.call(model, card.device)
    aimdo.configure(vram_limit="6MiB")
    with streaming(aimdo.offload(model)):
        for _ in range(3):
            assert torch.equal(published.call(model, card.device), expected)
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear8bitLt):  # its alias must not hold the old memory
            assert layer.state.CB._weight is layer.weight._weight


@torch.no_grad()
def test_compressed_tensors_is_offloaded_layer_by_layer_as_it_widens(card, tmp_path):
    model = aimdo.offload(QUANTISED["w4a16"](tmp_path).load_plain())
    kept = []
    model.register_forward_pre_hook(lambda *_: kept.extend(aimdo.stats(model).kept_names))
    logits(model, card.device)
    # These were too small to offload while they were packed, and so wait for the call to begin.
    assert {name.split(".")[-2] for name in kept} == {"k_proj", "v_proj"}
    assert aimdo.stats(model).kept_names == ()


@torch.no_grad()
def test_4_bit_layers_are_quantised_on_their_way_and_their_scales_stream(card):
    def build():
        torch.manual_seed(0)
        options = {"compress_statistics": False, "compute_dtype": torch.float32}
        return nn.Sequential(*(bnb.nn.Linear4bit(1024, 1024, **options) for _ in range(4)))

    plain, model = build().to(card.device), aimdo.offload(build())
    x = torch.randn(2, 1024, device=card.device)
    assert aimdo.stats(model).weight_bytes == 4 * (MIB // 2 + MIB // 16)
    assert type(model[0].weight).__name__ == "Params4bit"  # by which peft knows it
    for each in (model, copy.deepcopy(model), model.to(card.device)):
        assert torch.equal(each(x), plain(x))
    with torch.inference_mode():
        assert torch.equal(model(x), plain(x))


@torch.no_grad()
def test_4_bit_model_is_saved_as_the_plain_one_is(card, tmp_path):
    published = bitsandbytes(tmp_path, **NF4)
    published.load_plain().save_pretrained(tmp_path / "plain")
    aimdo.offload(published.load_plain()).save_pretrained(tmp_path / "ours")
    plain, ours = (tmp_path / name / "model.safetensors" for name in ("plain", "ours"))
    assert plain.read_bytes() == ours.read_bytes()


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_adapter_on_a_quantised_base_trains_and_merges(card, tmp_path, name):
    published = QUANTISED[name](tmp_path)
    aimdo.configure(vram_limit="6MiB")
    results = []
    for base in (published.load_plain(), aimdo.offload(published.load_plain())):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        logits(model, card.device).float().square().mean().backward()
        gradients = [each.grad for each in model.parameters() if each.requires_grad]
        with torch.no_grad():
            results.append([*gradients, logits(model.merge_and_unload(), card.device)])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))
    assert aimdo.stats(base).kept_names == ()


@pytest.mark.parametrize("name", ["gguf_q8_0", "nf4", "int8"])
@torch.no_grad()
def test_quantised_layer_compiles_into_one_graph(card, tmp_path, name):
    published = QUANTISED[name](tmp_path)
    layers = []
    for model in (published.on_device(card), aimdo.offload(published.load_plain())):
        largest = max(model.modules(), key=lambda each: getattr(each, "out_features", 0))
        layers.append(torch.compile(largest, backend="aot_eager", fullgraph=True))
    x = torch.randn(2, largest.in_features, device=card.device)
    assert torch.equal(layers[0](x), layers[1](x))
    assert aimdo.stats(model).uploaded_bytes > 0
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["gguf_q8_0", "layerwise_fp8"])
@torch.no_grad()
@pytest.mark.slow
def test_compiled_blocks_take_as_many_graphs_as_the_plain_ones(card, tmp_path, name):
    published = QUANTISED[name](tmp_path)
    results, graphs = [], []
    for model in (published.on_device(card), aimdo.offload(published.load_plain())):
        graphs.append(counter := CompileCounter())
        for block in model.transformer_blocks[:3]:
            block.compile(backend=counter)
        results.append(published.call(model, card.device))
        torch.compiler.reset()
    assert torch.equal(*results)
    assert graphs[0].frame_count == graphs[1].frame_count > 0
    aimdo.restore(model)


@pytest.mark.parametrize(("name", "most"), [("gguf_q8_0", 0), ("nf4", 0), ("layerwise_fp8", 1)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_known_layer_is_not_dispatched_view_by_view(card, tmp_path, monkeypatch, name, most, mode):
    published = QUANTISED[name](tmp_path)
    plain, model = published.on_device(card), aimdo.offload(published.load_plain())
    path = {"gguf_q8_0": "img_mlp.net.2", "nf4": "mlp.up_proj", "layerwise_fp8": "ff.net.2"}[name]
    layers = [
        next(part for key, part in each.named_modules() if key.endswith(path))
        for each in (plain, model)
    ]
    dtype = torch.float32 if "gguf" in name else torch.bfloat16
    x = torch.randn(2, 3, layers[0].in_features, device=card.device, dtype=dtype)
    with mode():
        for _ in range(2):
            published.call(model, card.device)
        monkeypatch.setattr(dispatch, "_run", counted := mock.Mock(wraps=dispatch._run))
        assert torch.equal(layers[1](x), layers[0](x))
    assert counted.call_count == most
    counted.reset_mock()
    monkeypatch.undo()


@torch.no_grad()
def test_patched_quantised_layer_may_keep_its_weight(card, tmp_path, monkeypatch):
    published, kept = QUANTISED["nf4"](tmp_path), {}
    aimdo.configure(vram_limit="4MiB")
    plain, model = published.on_device(card), aimdo.offload(published.load_plain())
    published.call(model, card.device)
    stock = bnb.nn.Linear4bit.forward

    @functools.wraps(stock)
    def keeping(layer, x):
        kept[layer] = layer.weight.view(-1)
        return stock(layer, x)

    monkeypatch.setattr(bnb.nn.Linear4bit, "forward", keeping)
    for each in (plain, model, model):
        published.call(each, card.device)
    pairs = [pair for pair in zip(plain.modules(), model.modules(), strict=True) if pair[0] in kept]
    assert len(pairs) == 35
    assert all(torch.equal(kept[theirs], kept[ours]) for theirs, ours in pairs)
    kept.clear()
