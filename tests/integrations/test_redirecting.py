"""What accelerate's calls and device maps mean under `aimdo run`, whose patches are put on here."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from accelerate import big_modeling
from accelerate.utils import modeling
from transformers import AutoModelForCausalLM

import aimdo
from aimdo_core.loading import pending
from aimdo_core.modules.inventory import weights_of
from support.commands import redirected
from support.models import streaming
from zoo import draw, flux_pipeline, language_model, prompt


@pytest.fixture(autouse=True)
def small_limit(card, no_gradients, monkeypatch):
    aimdo.configure(vram_limit="4MiB")
    monkeypatch.setattr(pending, "BYTES_PER_SCAN", 1)
    # Under `aimdo run`, this is patched before it is imported there.
    fill = lambda *args, **kwargs: modeling.load_checkpoint_in_model(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(big_modeling, "load_checkpoint_in_model", fill)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    language_model(num_hidden_layers=3, tie_word_embeddings=True).save_pretrained(path)
    return path


def plain_model(folder, card, **options):
    return copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder, **options)).to(card.device)


def empty(folder):
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model.tie_weights()
    return model.eval()


def split(layers, rest=0):
    others = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    return dict.fromkeys(others, rest) | {"model.layers": layers}


def assert_ours(model, plain, card, inputs=None):
    inputs = prompt(card) if inputs is None else inputs
    with streaming(model):
        for _ in range(2):
            found = model(inputs).logits
            assert found.device == inputs.device
            assert torch.equal(found.to(card.device), plain(prompt(card)).logits)
    assert not any("_hf_hook" in vars(part) for part in model.modules())


def assert_in_files(model):
    assert [each.name for each in weights_of([model]) if each.is_in_ram] == []


def assert_mapped_to(card, places):
    assert {torch.device(place) for place in places.values()} == {card.device}
    assert not {"cpu", "disk"} & set(places.values())


def filled(folder, device_map, **options):
    load = big_modeling.load_checkpoint_and_dispatch
    return load(empty(folder), str(folder), device_map, **options)


def in_two_steps(folder, spill):
    model, places = empty(folder), split("disk")
    modeling.load_checkpoint_in_model(model, str(folder), places, spill)
    return big_modeling.dispatch_model(model, places, offload_dir=spill)


def loaded(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


WITH_A_MAP = {
    "checkpoint, automatic": lambda folder, spill: filled(folder, "auto"),
    "checkpoint, split": lambda folder, spill: filled(folder, split("disk"), offload_folder=spill),
    "checkpoint, then dispatch": in_two_steps,
    "dispatch": lambda folder, spill: big_modeling.dispatch_model(loaded(folder), split("cpu")),
    "from_pretrained": lambda folder, spill: loaded(folder, device_map=split("cpu")),
}


@pytest.mark.parametrize("place", WITH_A_MAP.values(), ids=WITH_A_MAP)
def test_device_map_means_aimdo_and_inputs_may_still_be_on_the_cpu(card, folder, tmp_path, place):
    plain = plain_model(folder, card)
    with redirected() as said:
        model = place(folder, tmp_path)
        assert_ours(model, plain, card, prompt(card).cpu())
    assert_in_files(model)
    assert_mapped_to(card, model.hf_device_map)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (len(said), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize("name", ["cpu_offload", "disk_offload", "cpu_offload_with_hook"])
def test_offloading_call_means_aimdo(card, folder, tmp_path, name, caplog):
    plain, folders = plain_model(folder, card), [tmp_path] * (name == "disk_offload")
    with redirected():
        model = getattr(big_modeling, name)(loaded(folder), *folders, execution_device=card.device)
        if name == "cpu_offload_with_hook":
            model, hook = model
            hook.offload()
        assert_ours(model, plain, card)
        assert model(prompt(card).cpu()).logits.is_cpu or name == "cpu_offload_with_hook"
    assert_in_files(model)
    assert [record for record in caplog.records if record.name == "aimdo"] == []


def test_checkpoint_is_cast_as_accelerate_casts_it(card, folder):
    plain = filled(folder, {"": "cpu"}, dtype=torch.bfloat16).to(card.device)
    with redirected():
        model = filled(folder, "auto", dtype=torch.bfloat16)
        assert torch.equal(model(prompt(card)).logits, plain(prompt(card)).logits)
    assert aimdo.stats(model).weight_bytes > 0
    assert_in_files(model)


def test_values_that_only_accelerate_knows_of_are_taken_over(card, folder):
    plain, model = plain_model(folder, card), language_model(num_hidden_layers=3)
    with redirected():
        big_modeling.cpu_offload(model, card.device, state_dict=plain.cpu().state_dict())
    assert_ours(model, plain.to(card.device), card)


def test_map_that_names_only_the_cpu_is_left_alone(card, folder):
    with redirected() as said:
        model = filled(folder, {"": "cpu"})
    assert (model.hf_device_map, aimdo.stats(model).weight_bytes, said) == ({"": "cpu"}, 0, [])


def test_model_with_our_map_suits_peft_trainer_and_pipelines(card, folder, tmp_path):
    plain = plain_model(folder, card)
    model = aimdo.load(AutoModelForCausalLM, folder, device_map="auto")
    tokenizer = transformers.BertTokenizer(vocab={"[UNK]": 0})
    transformers.TextGenerationPipeline(model, tokenizer=tokenizer, device=card.device)
    assert_mapped_to(card, model.hf_device_map)

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(plain_model(folder, card), config).save_pretrained(tmp_path)
    plain, model = (peft.PeftModel.from_pretrained(m, tmp_path) for m in (plain, model))
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path))
    assert not trainer.is_model_parallel
    assert_ours(trainer.accelerator.prepare(model), plain, card)
    assert_in_files(model.base_model.model.model.layers[0].mlp)
    assert not hasattr(aimdo.restore(model), "hf_device_map")


@pytest.mark.parametrize("way", ["load", "run"])
def test_pipeline_has_a_map_and_may_still_be_moved(card, tmp_path, way):
    aimdo.configure(vram_limit="12MiB")
    flux_pipeline().save_pretrained(tmp_path)
    expected = draw(diffusers.FluxPipeline.from_pretrained(tmp_path).to(card.device))
    if way == "load":
        pipeline = aimdo.load(diffusers.FluxPipeline, tmp_path, device_map="balanced")
    else:
        with redirected():
            pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path, device_map="balanced")
    assert set(pipeline.hf_device_map) == {"transformer", "vae", "text_encoder", "text_encoder_2"}
    assert_mapped_to(card, pipeline.hf_device_map)
    pipeline.to(card.device).enable_model_cpu_offload()
    assert draw(pipeline) == expected
    modules = [pipeline.components[name] for name in pipeline.hf_device_map]
    for module in modules:
        module.cpu()
    assert aimdo.stats(pipeline.to(card.device)).weight_bytes > 0
    for module in modules:
        module.cpu()
    assert aimdo.restore(pipeline).hf_device_map is None


def test_pipeline_that_is_moved_is_announced_in_one_line(card):
    aimdo.configure(vram_limit="12MiB")
    with redirected() as said:
        flux_pipeline().to("cuda").to("cuda")
    (line,) = said
    assert all(name in line for name in ("AutoencoderKL (", "FluxTransformer2DModel ("))
