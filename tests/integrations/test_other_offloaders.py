"""accelerate's and diffusers' own offloading, before `offload` and after it."""

import copy
import functools
import shutil

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from accelerate import hooks
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from torch import nn

import aimdo
from support.models import MIB, run_python, streaming
from zoo import flux_pipeline, language_model, prompt

pytestmark = pytest.mark.usefixtures("small_limit")


@pytest.fixture
def small_limit(card):
    aimdo.configure(vram_limit="4MiB")
    with torch.no_grad():
        yield


def place_of(card):
    """As a device map names it."""
    return "cpu" if card.device.type == "cpu" else card.device.index


def device_map(card, layers):
    rest = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    return dict.fromkeys(rest, place_of(card)) | {"model.layers": layers}


def in_groups(model, card, kind="leaf_level", **options):
    apply_group_offloading(model, card.device, offload_type=kind, num_blocks_per_group=2, **options)


OFFLOADERS = {
    "cpu_offload": lambda model, card, folder: accelerate.cpu_offload(model, card.device),
    "whole blocks and buffers": lambda model, card, folder: accelerate.cpu_offload(
        model, card.device, offload_buffers=True, preload_module_classes=["LlamaDecoderLayer"]
    ),
    "disk_offload": lambda model, card, folder: accelerate.disk_offload(model, folder, card.device),
    "a device map": lambda model, card, folder: accelerate.dispatch_model(
        model, device_map(card, "disk"), offload_dir=folder
    ),
    "leaf groups": lambda model, card, folder: in_groups(model, card),
    "block groups": lambda model, card, folder: in_groups(model.model, card, "block_level"),
    "groups on disk": lambda model, card, folder: in_groups(
        model, card, offload_to_disk_path=str(folder)
    ),
}
each_offloader = pytest.mark.parametrize("other", OFFLOADERS.values(), ids=OFFLOADERS)


def plain_and_offloaded(card, **options):
    model = language_model(num_hidden_layers=3, **options)
    return copy.deepcopy(model).to(card.device), model


def assert_ours(model, plain, card):
    with streaming(model):
        for _ in range(2):
            assert torch.equal(model(prompt(card)).logits, plain(prompt(card)).logits)
    assert aimdo.stats(model).kept_names == ()


def hooks_on(model):
    registries = [vars(part).get("_diffusers_hook") for part in model.modules()]
    return [vars(part)["_hf_hook"] for part in model.modules() if "_hf_hook" in vars(part)] + [
        hook for registry in registries if registry for hook in registry.hooks.values()
    ]


def condition_of(model):
    attributes = [(sorted(vars(part)), vars(part).get("forward")) for part in model.modules()]
    return attributes, hooks_on(model), [(id(p), p.is_meta) for p in model.parameters()]


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "aimdo"]


# ---- Before ----


@each_offloader
def test_aimdo_takes_over(card, tmp_path, other, caplog):
    plain, model = plain_and_offloaded(card)
    other(model, card, tmp_path / "offloaded")
    aimdo.offload(model)
    shutil.rmtree(tmp_path / "offloaded", ignore_errors=True)
    assert_ours(model, plain, card)
    assert (hooks_on(model), hasattr(model, "hf_device_map")) == ([], False)
    assert sum("taking over" in message for message in said(caplog)) == 1
    aimdo.restore(model).to(card.device)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not any("forward" in vars(part) for part in model.modules())


@pytest.mark.parametrize("name", ["cpu_offload", "a device map", "leaf groups"])
def test_refused_takeover_changes_nothing(card, tmp_path, name):
    plain, model = plain_and_offloaded(card)
    OFFLOADERS[name](model, card, tmp_path)
    model.unused = torch.nn.LazyLinear(4)
    before = condition_of(model)
    with pytest.raises(aimdo.UsageError, match="is lazy"):
        aimdo.offload(model)
    assert condition_of(model) == before
    assert torch.equal(model(prompt(card)).logits, plain(prompt(card)).logits)


@pytest.mark.parametrize("name", ["disk_offload", "groups on disk"])
def test_weights_on_disk_that_cannot_be_had_are_refused(card, tmp_path, name, monkeypatch):
    _, model = plain_and_offloaded(card)
    OFFLOADERS[name](model, card, tmp_path / "offloaded")
    before = condition_of(model)
    with monkeypatch.context() as patch:
        patch.setattr(card.library, "aimdo_available_ram_bytes", lambda: MIB)
        with pytest.raises(aimdo.UsageError, match=r"on disk.*checkpoint="):
            aimdo.offload(model)
    shutil.rmtree(tmp_path / "offloaded")
    with pytest.raises(aimdo.UsageError, match="cannot read"):
        aimdo.offload(model)
    assert condition_of(model) == before


@pytest.mark.parametrize("layers", ["cpu", "disk"])
def test_model_loaded_with_a_device_map_keeps_its_ties_and_takes_an_adapter(card, tmp_path, layers):
    plain, saved = plain_and_offloaded(card, tie_word_embeddings=True)
    saved.save_pretrained(tmp_path / "model")
    places = device_map(card, layers) | dict.fromkeys(["model.embed_tokens", "lm_head"], layers)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    if layers == "cpu" == card.device.type:  # then it has no hooks, and is mapped and misaligned
        model = accelerate.cpu_offload(copy.deepcopy(model), card.device)
    assert_ours(aimdo.offload(model), plain, card)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(saved, config).save_pretrained(tmp_path / "lora")
    plain, model = (peft.PeftModel.from_pretrained(m, tmp_path / "lora") for m in (plain, model))
    assert_ours(model, plain, card)


def test_weights_on_disk_stay_out_of_ram_with_a_checkpoint(card, tmp_path):
    plain, model = plain_and_offloaded(card)
    model.save_pretrained(tmp_path / "model")
    accelerate.disk_offload(model, tmp_path / "offloaded", card.device)
    shutil.rmtree(tmp_path / "offloaded")
    assert_ours(aimdo.offload(model, checkpoint=tmp_path / "model"), plain, card)


def test_parameter_of_another_class_is_refused(card):
    class Quantised(nn.Parameter):
        pass

    layer = nn.Linear(256, 256)
    layer.weight = Quantised(layer.weight.data)
    accelerate.cpu_offload(layer, card.device)
    with pytest.raises(aimdo.UsageError, match=r"accelerate.*Quantised"):
        aimdo.offload(layer)


def test_part_of_a_group_is_refused(card):
    _, model = plain_and_offloaded(card)
    in_groups(model.model, card, "block_level")
    with pytest.raises(aimdo.UsageError, match="whole model"):
        aimdo.offload(model.model.layers[0])


class Doubling(hooks.ModelHook):
    def post_forward(self, module, output):
        return 2 * output


class Tripling(ModelHook):
    def new_forward(self, module, x):
        return 3 * self.fn_ref.original_forward(x)


def wrap_by_hand(layer):
    layer.forward = functools.partial(lambda inner, x: 5 * inner(x), layer.forward)


@pytest.mark.parametrize("name", ["cpu_offload", "leaf groups"])
def test_wrappers_added_on_top_of_the_other_offloader_survive(card, tmp_path, name):
    plain, model = plain_and_offloaded(card)
    OFFLOADERS[name](model, card, tmp_path)
    for each in (plain, model):
        first, second, third = (layer.mlp.up_proj for layer in each.model.layers)
        hooks.add_hook_to_module(first, Doubling(), append=True)
        HookRegistry.check_if_exists_or_initialize(second).register_hook(Tripling(), "tripling")
        wrap_by_hand(third)
    assert_ours(aimdo.offload(model), plain, card)


@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_that_do_not_offload_keep_working(card, when, caplog):
    plain, model = plain_and_offloaded(card)
    if when == "after":
        aimdo.offload(model)
    for each in (plain, model):
        hooks.add_hook_to_module(each, hooks.AlignDevicesHook(card.device, io_same_device=True))
        hooks.add_hook_to_module(each.model.layers[0].mlp.up_proj, Doubling())
    if when == "before":
        aimdo.offload(model)
    assert_ours(model, plain, card)
    assert torch.equal(model(prompt(card).cpu()).logits, plain(prompt(card).cpu()).logits)
    assert len(hooks_on(model)) == 2
    assert not any("accelerate" in message for message in said(caplog))


# ---- After ----


@each_offloader
def test_other_offloader_is_refused_until_restore(card, tmp_path, other):
    plain, model = plain_and_offloaded(card)
    before = condition_of(aimdo.offload(model))
    with pytest.raises(aimdo.UsageError, match=r"(accelerate|diffusers).*aimdo\.restore"):
        other(model, card, tmp_path)
    assert condition_of(model) == before
    assert_ours(model, plain, card)
    other(aimdo.restore(model), card, tmp_path)
    assert hooks_on(model)


def test_offloading_hook_added_by_hand_is_refused(card):
    layer = aimdo.offload(nn.Linear(256, 256))
    before = condition_of(layer)
    for hook in (hooks.AlignDevicesHook(card.device, offload=True), hooks.CpuOffload("meta")):
        with pytest.raises(aimdo.UsageError, match="accelerate"):
            hooks.add_hook_to_module(layer, hook)
        assert condition_of(layer) == before


def test_hook_that_would_send_the_model_to_the_cpu_leaves_it_offloaded(card, caplog):
    plain, model = plain_and_offloaded(card)
    _, hook = accelerate.cpu_offload_with_hook(aimdo.offload(model), card.device)
    hook.offload()
    assert_ours(model, plain, card)
    assert sum("stays in charge" in message for message in said(caplog)) == 1


@pytest.mark.tooling
def test_libraries_are_not_imported_by_us_and_are_patched_when_they_come():
    script = """if True:
        import sys, torch, aimdo
        model = aimdo.offload(torch.nn.Linear(256, 256))
        assert not {"accelerate", "diffusers"} & set(sys.modules)
        from accelerate import cpu_offload
        try:
            cpu_offload(model)
        except aimdo.UsageError as error:
            print(error)
    """
    result = run_python("-c", script)
    assert "aimdo has offloaded this Linear already" in result.stdout, result.stderr


# ---- Pipelines ----

SWITCHES = {
    "model": lambda pipeline, card: pipeline.enable_model_cpu_offload(device=card.device),
    "sequential": lambda pipeline, card: pipeline.enable_sequential_cpu_offload(device=card.device),
    "group": lambda pipeline, card: pipeline.enable_group_offload(
        card.device, offload_type="leaf_level", use_stream=card.device.type != "cpu"
    ),
}


def draw(pipeline):
    options = {"height": 16, "width": 16, "max_sequence_length": 16, "output_type": "pt"}
    generator = torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=2, generator=generator, **options).images


def pipelines(card):
    pipeline = flux_pipeline()
    aimdo.configure(vram_limit="12MiB")
    return draw(copy.deepcopy(pipeline).to(card.device)), pipeline


def assert_whole_pipeline_is_ours(pipeline, expected):
    with streaming(pipeline.transformer):
        for _ in range(2):
            assert torch.equal(draw(pipeline), expected)
    modules = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
    assert not any(map(hooks_on, modules))
    assert aimdo.stats(pipeline).kept_names == ()


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_pipeline_is_taken_over_and_then_stays_ours(card, switch, caplog):
    expected, pipeline = pipelines(card)
    switch(pipeline, card)
    assert_whole_pipeline_is_ours(aimdo.offload(pipeline).to(card.device), expected)
    assert not any("stays in charge" in message for message in said(caplog))
    switch(pipeline, card), switch(pipeline, card)
    assert_whole_pipeline_is_ours(pipeline, expected)
    assert sum("stays in charge" in message for message in said(caplog)) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_pipeline_with_one_offloaded_component_becomes_ours(card, when):
    expected, pipeline = pipelines(card)
    if when == "before":  # a pipeline makes that call again whenever it has drawn
        SWITCHES["model"](pipeline, card)
    aimdo.offload(pipeline.transformer)
    if when == "after":
        SWITCHES["model"](pipeline, card)
    assert_whole_pipeline_is_ours(pipeline, expected)


def test_pipeline_with_a_switch_of_its_own_stays_ours(card):
    class OwnWay(diffusers.DiffusionPipeline):
        def __init__(self, net):
            self.register_modules(net=net)

        def enable_model_cpu_offload(self):
            self.net.cpu()

    pipeline = aimdo.offload(OwnWay(nn.Linear(256, 256)))
    pipeline.enable_model_cpu_offload()
    assert aimdo.stats(pipeline).weight_bytes == MIB // 4


# ---- Running out of memory ----


def test_accelerate_tries_a_smaller_batch_when_we_have_no_room(card):
    model, sizes = aimdo.offload(nn.Linear(512, 1024)), []

    @accelerate.find_executable_batch_size(starting_batch_size=4)
    def step(size):
        sizes.append(size)
        with aimdo.VBAR("4MiB") as vbar:
            if size == 4:
                assert vbar.fault(0, 4 * MIB) is not None
            return model(torch.ones(size, 512, device=card.device))

    assert len(step()) == sizes[1] < sizes[0]
