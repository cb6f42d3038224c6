"""diffusers' modular pipelines and their manager, with `load`, `offload` and `aimdo run`."""

import copy

import diffusers
import pytest
import torch
from diffusers import ComponentsManager, ModularPipeline

import aimdo
from aimdo_core.loading import pending
from aimdo_core.modules.inventory import weights_of
from aimdo_core.modules.targets import modules_of
from support.commands import redirected
from support.models import MIB, streaming
from zoo import flux_pipeline


@pytest.fixture(autouse=True)
def small_limit(card, no_gradients, monkeypatch):
    aimdo.configure(vram_limit="12MiB")
    monkeypatch.setattr(pending, "BYTES_PER_SCAN", 1)
    # The manager asks this of the simulator's device, which is the CPU.
    monkeypatch.setattr(torch.cpu, "mem_get_info", lambda *_: (MIB, MIB), raising=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    flux_pipeline().save_pretrained(path := tmp_path_factory.mktemp("pipeline"))
    return str(path)


def whole(folder, **options):
    pipeline = ModularPipeline.from_pretrained(folder, **options)
    pipeline.load_components()
    return pipeline


def draw(pipeline):
    options = {"height": 16, "width": 16, "max_sequence_length": 16, "output_type": "pt"}
    options |= {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
    return pipeline(prompt="a cat", output="images", **options)


def assert_ours(pipeline, expected, in_files=True):
    with streaming(pipeline.transformer):
        for _ in range(2):
            assert torch.equal(draw(pipeline), expected)
    modules = modules_of(pipeline).values()
    assert len(modules) == 4
    assert all(aimdo.stats(each).weight_bytes and not hasattr(each, "_hf_hook") for each in modules)
    assert not (in_files and any(each.is_in_ram for each in weights_of(modules)))


def said(caplog, words):
    return sum(words in each.getMessage() for each in caplog.records if each.name == "aimdo")


@pytest.mark.parametrize("way", ["load", "offload"])
def test_components_that_come_later_are_offloaded(card, folder, way):
    expected = draw(whole(folder).to(card.device))
    if way == "load":
        pipeline = aimdo.load(ModularPipeline, folder)
    else:
        pipeline = aimdo.offload(ModularPipeline.from_pretrained(folder))
    assert aimdo.stats(pipeline).weight_bytes == 0
    pipeline.load_components(names=["transformer"])
    pipeline.load_components()
    assert_ours(pipeline, expected)

    def another():
        return diffusers.FluxTransformer2DModel.from_pretrained(folder, subfolder="transformer")

    pipeline.update_components(transformer=another())
    assert_ours(pipeline, expected, in_files=False)
    aimdo.restore(pipeline).update_components(transformer=another())
    assert aimdo.stats(pipeline).weight_bytes == 0


def test_component_that_is_cast_stays_in_its_file(card, folder):
    pipeline = aimdo.load(ModularPipeline, folder)
    pipeline.load_components(names="transformer", dtype=torch.bfloat16)
    weights = weights_of([pipeline.transformer])
    assert weights
    assert not any(each.is_in_ram for each in weights)


def test_checkpoint_for_no_components_is_refused(folder):
    with pytest.raises(aimdo.UsageError, match="load_components"):
        aimdo.offload(ModularPipeline.from_pretrained(folder), checkpoint=folder)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("way", ["to", "manager"])
def test_under_aimdo_run(card, folder, way, when, caplog):
    expected, manager = draw(whole(folder).to(card.device)), ComponentsManager()
    with redirected():
        pipeline = ModularPipeline.from_pretrained(folder, components_manager=manager)
        place = pipeline.to if way == "to" else manager.enable_auto_cpu_offload
        steps = [lambda: place("cuda"), pipeline.load_components]
        for step in steps if when == "before" else reversed(steps):
            step()
        assert_ours(pipeline, expected)
    assert said(caplog, "") == 0


def test_manager_that_is_given_an_offloaded_model_leaves_aimdo_in_charge(card, folder, caplog):
    expected, manager = draw(whole(folder).to(card.device)), ComponentsManager()
    manager.enable_auto_cpu_offload(card.device)
    pipeline = whole(folder, components_manager=manager)
    pipeline.update_components(vae=aimdo.offload(copy.deepcopy(whole(folder).vae)))
    manager.enable_auto_cpu_offload(card.device)
    assert_ours(pipeline, expected, in_files=False)
    assert said(caplog, "stays in charge") == 1
    manager.disable_auto_cpu_offload()
    assert_ours(pipeline, expected, in_files=False)


def test_pipeline_is_taken_over_from_its_manager(card, folder, caplog):
    expected, manager = draw(whole(folder).to(card.device)), ComponentsManager()
    pipeline = whole(folder, components_manager=manager)
    manager.enable_auto_cpu_offload(card.device)
    assert_ours(aimdo.offload(pipeline), expected, in_files=False)
    assert said(caplog, "taking over") == 1
    manager.disable_auto_cpu_offload()
    assert_ours(pipeline, expected, in_files=False)
