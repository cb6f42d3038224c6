"""`aimdo.load`, with the libraries' own loaders, on files that they wrote."""

import os
import re
import shutil
from dataclasses import replace
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import aimdo
from aimdo_core.loading import pending
from aimdo_core.modules.inventory import kept_on_device, weights_of
from formats import (
    QUANTISED,
    QUANTS,
    Published,
    flux_in_its_original_layout,
    kept_weights,
    lfm2_gguf,
    llama_gguf,
    logits,
    mixture,
    wide_llama,
)
from support.models import MIB, run_python, streaming
from zoo import draw, flux_pipeline, language_model

pytestmark = pytest.mark.usefixtures("no_cpu_repacking")


def llama(folder, **saving):
    language_model().save_pretrained(folder, **saving)
    options = {"variant": saving.get("variant")}
    return Published(AutoModelForCausalLM, str(folder), logits, lambda: options)


def pickled(folder):
    model = language_model()
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return Published(AutoModelForCausalLM, str(folder), logits)


def filled_from_pth(folder):
    def load(path):
        model = language_model()
        model.load_state_dict(torch.load(path))
        return model

    torch.save(language_model().state_dict(), folder / "model.pth")
    return Published(load, str(folder / "model.pth"), logits)


def in_bfloat16(publish, folder):
    published = publish(folder)
    return replace(published, options=lambda: published.options() | {"dtype": torch.bfloat16})


def decompressed_place():
    """The plain model computes where it was loaded, wherever it is moved afterwards."""
    return "cuda" if aimdo.backend().name != "sim" else None


def decompressed(folder):
    def options():
        config = transformers.CompressedTensorsConfig(run_compressed=False)
        return {"quantization_config": config, "device_map": decompressed_place()}

    return replace(QUANTISED["w4a16"](folder), options=options)


def decompressed_by_its_loader(folder):
    """As transformers 5.17 does for that option."""

    def loader(path, **options):
        model = AutoModelForCausalLM.from_pretrained(path, **options)
        model.hf_quantizer.compressor.decompress_model(model)
        return model

    def options():
        return {"device_map": decompressed_place()}

    return replace(QUANTISED["w4a16"](folder), loader=loader, options=options)


IN_THEIR_FILES = {
    "folder": llama,
    "shards_of_a_variant": partial(llama, variant="fp32", max_shard_size="3MB"),
    "bin": pickled,
    "pth": filled_from_pth,
    "mixture": partial(mixture, max_shard_size="2MB"),
    "single_file": flux_in_its_original_layout,
    "single_gguf": partial(flux_in_its_original_layout, quantised=True),
    **{name: QUANTISED[name] for name in ("gguf_q4_k", "nf4_saved", "int8_saved")},
    **{name: QUANTISED[name] for name in ("layerwise_fp8", "fp8_dynamic")},
    "transformers_gguf": llama_gguf,
    "gguf_mixture": partial(llama_gguf, kind=QUANTS.Q4_K, experts=4, dtype=torch.bfloat16),
    "gguf_of_halves": partial(llama_gguf, kind=QUANTS.F16, dtype=torch.bfloat16),
    "gguf_read_in_torch": lfm2_gguf,
    "folder_cast": partial(in_bfloat16, llama),
    "mixture_cast": partial(in_bfloat16, mixture),
    "single_file_cast": partial(in_bfloat16, flux_in_its_original_layout),
    "decompressed_as_it_loads": decompressed,
    "decompressed_once_read": decompressed_by_its_loader,
}


def load(published, **options):
    return aimdo.load(published.loader, published.path, **published.options(), **options)


def in_ram(model):
    return sum(weight.size for weight in weights_of([model]) if weight.is_in_ram)


@torch.no_grad()
def check_results(published, model, card):
    expected = published.call(published.on_device(card), card.device)
    assert expected.isfinite().all()
    with streaming(model):
        for _ in range(3):
            assert torch.equal(published.call(model, card.device), expected)
    assert not kept_weights(model)


@pytest.fixture(autouse=True)
def small_card(card, monkeypatch):
    aimdo.configure(vram_limit="4MiB")
    monkeypatch.setattr(pending, "BYTES_PER_SCAN", MIB)


@pytest.mark.parametrize("name", IN_THEIR_FILES)
def test_weights_stay_in_their_files(card, tmp_path, name, caplog):
    published = IN_THEIR_FILES[name](tmp_path)
    model = load(published)
    check_results(published, model, card)
    assert in_ram(model) == 0
    assert "aimdo" not in caplog.text


def test_what_the_loader_computes_is_in_ram_and_one_line_says_so(card, tmp_path, caplog):
    published = QUANTISED["nf4"](tmp_path)
    model = load(published)
    check_results(published, model, card)
    assert re.findall(r"([\d.]+) MiB of weights are in RAM", caplog.text) == [
        f"{in_ram(model) / MIB:.1f}"
    ]


def test_loader_that_reads_in_an_unknown_way_still_works(card, tmp_path, caplog):
    def through_numpy(folder):
        model, arrays = language_model(), load_file(f"{folder}/model.safetensors")
        model.load_state_dict({name: torch.from_numpy(each) for name, each in arrays.items()})
        return model

    published, model = llama(tmp_path), aimdo.load(through_numpy, tmp_path)
    check_results(published, model, card)
    assert in_ram(model) == aimdo.stats(model).weight_bytes
    assert re.search("in a way that aimdo cannot follow.*safetensors or torch.load", caplog.text)


@pytest.mark.parametrize("name", ["nf4", "nf4_saved", "int8", "int8_saved"])
def test_weights_do_not_gather_on_the_gpu_as_they_load(card, tmp_path, monkeypatch, name):
    """On the simulator, the CPU has to pass for it."""
    published, models, held = QUANTISED[name](tmp_path), [], []
    monkeypatch.setattr(pending, "is_on_gpu", lambda tensor: tensor.device == card.device)
    if card.device.type == "cpu":  # where moving to the device would copy nothing
        move = lambda tensor, device, dtype: tensor[...].to(device, dtype, copy=True)  # noqa: E731
        monkeypatch.setattr("transformers.core_model_loading._materialize_copy", move)
    place = transformers.core_model_loading.set_param_for_module

    def place_and_count(model, *arguments):
        place(model, *arguments)
        models[:] = [model]
        sizes = kept_on_device(model)
        held.append(
            sum(size for key, size in sizes.items() if not model.get_parameter(key).is_meta)
        )

    monkeypatch.setattr("transformers.core_model_loading.set_param_for_module", place_and_count)
    model = load(published)
    assert models.pop() is model
    assert 0 < max(held) < aimdo.stats(model).weight_bytes / 3
    check_results(published, model, card)
    models.clear()
    assert (in_ram(model) == 0) == ("saved" in name)


@pytest.mark.parametrize("name", ["diffusers_nf4", "diffusers_nf4_saved", "diffusers_int8"])
def test_nor_do_they_under_diffusers(card, tmp_path, monkeypatch, name):
    published, held = QUANTISED[name](tmp_path), []
    monkeypatch.setattr(pending, "is_on_gpu", lambda tensor: tensor.device == card.device)
    quantisers = diffusers.quantizers.bitsandbytes
    kind = getattr(quantisers, f"BnB{8 if 'int8' in name else 4}BitDiffusersQuantizer")
    place = kind.create_quantized_param

    def place_and_count(quantiser, model, value, *args, **kwargs):
        place(quantiser, model, value.clone(), *args, **kwargs)  # as moving it to a GPU does
        empty = {name for name, each in model.named_parameters() if each.is_meta}
        held.append(sum(n for name, n in kept_on_device(model).items() if name not in empty))

    with monkeypatch.context() as patch:
        patch.setattr(kind, "create_quantized_param", place_and_count)
        model = load(published)
    assert 0 < max(held) < aimdo.stats(model).weight_bytes / 2
    check_results(published, model, card)
    assert (in_ram(model) == 0) == ("saved" in name)


@pytest.mark.slow
def test_mixture_takes_little_private_ram_at_any_time(tmp_path):
    sizes = {"moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 2}
    model = language_model("qwen3_moe", **sizes, num_hidden_layers=32, vocab_size=128)
    size = sum(each.nbytes for each in model.parameters())
    model.save_pretrained(tmp_path / "large", max_shard_size="100MB")
    mixture(tmp_path / "small")
    script = """if True:
        import re, sys, aimdo, transformers
        from transformers import core_model_loading as loading
        def private():
            return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        aimdo.load(transformers.AutoModelForCausalLM, sys.argv[1] + "/small")  # for its imports
        place, seen = loading.set_param_for_module, [private()]
        loading.set_param_for_module = lambda *given: (place(*given), seen.append(private()))
        model = aimdo.load(transformers.AutoModelForCausalLM, sys.argv[1] + "/large")
        print(max(seen) - seen[0], private() - seen[0])
    """
    result = run_python("-c", script, str(tmp_path))
    assert result.returncode == 0, result.stderr
    peak, after = map(int, result.stdout.split())
    assert (peak < 0.15 * size, after < 0.05 * size) == (True, True), (peak, after, size)


def test_model_outlives_its_files_and_can_be_saved_over_them(card, tmp_path):
    published = mixture(tmp_path / "model", max_shard_size="2MB")
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    model = aimdo.load(AutoModelForCausalLM, tmp_path / "copy")
    for path in (tmp_path / "copy").glob("*.safetensors"):
        path.write_bytes(b"")
    check_results(published, model, card)
    model.save_pretrained(tmp_path / "copy")
    check_results(published, aimdo.load(AutoModelForCausalLM, tmp_path / "copy"), card)


@torch.no_grad()
def test_pipeline(card, tmp_path, caplog):
    flux_pipeline().save_pretrained(tmp_path)
    aimdo.configure(vram_limit="8MiB")
    pipeline = aimdo.load(diffusers.DiffusionPipeline, tmp_path, device_map="cuda")
    assert draw(pipeline) == draw(diffusers.FluxPipeline.from_pretrained(tmp_path).to(card.device))
    assert aimdo.stats(pipeline).weight_bytes > 16 * MIB
    assert "aimdo" not in caplog.text


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_pretrained_model_by_its_hub_id(card, name):
    aimdo.configure(vram_limit="192MiB")
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Paris is", return_tensors="pt")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    plain = AutoModelForCausalLM.from_pretrained(name).to(card.device)
    model = aimdo.load(AutoModelForCausalLM, name)
    with streaming(model):
        ours, theirs = (m.generate(**prompt.to(card.device), **options) for m in (model, plain))
    assert torch.equal(torch.cat(ours.logits), torch.cat(theirs.logits))
    assert in_ram(model) == 0


@pytest.mark.hub
def test_transformers_pipeline(card):
    aimdo.configure(vram_limit="128MiB")
    task = ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    expected = transformers.pipeline(*task, device=card.device)("A fine film.")
    on_host = transformers.pipeline(*task, device="cpu")
    for pipeline in (aimdo.load(transformers.pipeline, *task), aimdo.offload(on_host)):
        assert (pipeline("A fine film."), pipeline.device) == (expected, card.device)
        assert aimdo.stats(pipeline).weight_bytes > 128 * MIB
    assert aimdo.restore(on_host).device.type == "cpu"
    assert on_host("A fine film.")[0]["label"] == "POSITIVE"


def test_other_results_come_back_beside_the_model(card, tmp_path):
    wide_llama().save_pretrained(tmp_path)
    model, info = aimdo.load(
        AutoModelForCausalLM, tmp_path, output_loading_info=True, compress=True
    )
    assert not info["missing_keys"]
    logits(model, card.device)
    assert aimdo.stats(model).saved_bytes > 0


def all_that_is_patched():
    owners = (torch, np.memmap, transformers.modeling_utils, diffusers.models.modeling_utils)
    return (
        [dict(vars(owner)) for owner in owners],
        {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        len(torch.nn.modules.module._global_parameter_registration_hooks),
        torch.overrides._get_current_function_mode_stack(),
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1000], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
@pytest.mark.parametrize("write", [QUANTISED["gguf_q4_k"], llama_gguf], ids=["diffusers", "llama"])
def test_bad_gguf_file_is_named_and_nothing_stays_patched(tmp_path, write, spoil, cause):
    published, path = write(tmp_path), tmp_path / "model.gguf"
    path.write_bytes(spoil(path.read_bytes()))
    before = all_that_is_patched()
    with pytest.raises(aimdo.CheckpointError, match=f"model.gguf .*{cause}"):
        load(published)
    assert all_that_is_patched() == before
