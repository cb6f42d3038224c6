"""A whole diffusers pipeline, whose components take turns."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch

import aimdo
from support.models import MIB, streaming
from zoo import flux_pipeline

pytestmark = pytest.mark.usefixtures("weight_form")


def draw(pipeline, prompt="a cat", **options):
    options |= {"height": 16, "width": 16, "max_sequence_length": 16, "output_type": "pt"}
    generator = torch.Generator().manual_seed(0)
    return pipeline(prompt, num_inference_steps=6, generator=generator, **options).images


def plain_and_offloaded(card, limit):
    pipeline = flux_pipeline()
    plain = copy.deepcopy(pipeline).to(card.device)
    aimdo.configure(vram_limit=limit)
    return plain, aimdo.offload(pipeline)


def test_pipeline_gives_the_same_images(card):
    plain, pipeline = plain_and_offloaded(card, "12MiB")
    assert pipeline.to(card.device).device == card.device
    with streaming(pipeline.transformer):
        for prompt in ("a cat", "a dog"):
            assert torch.equal(draw(pipeline, prompt), draw(plain, prompt))
    assert torch.equal(draw(aimdo.restore(pipeline).to(card.device)), draw(plain))


def test_running_component_takes_priority_and_the_others_keep_what_fits(card):
    _, pipeline = plain_and_offloaded(card, "30MiB")
    assert aimdo.stats(pipeline).weight_bytes > 30 * MIB
    steps = []

    def record(pipeline, step, timestep, tensors):
        steps.append((aimdo.stats(pipeline.transformer), aimdo.stats(pipeline)))
        return tensors

    for _ in range(2):
        draw(pipeline, callback_on_step_end=record)
        (earlier, _), (running, whole) = steps[-2:]
        assert running.resident_bytes == running.weight_bytes
        assert running.uploaded_bytes == earlier.uploaded_bytes
        assert whole.resident_bytes - running.resident_bytes >= 2 * MIB


def test_transformer_from_its_checkpoint_takes_a_lora(card, tmp_path):
    plain = flux_pipeline()
    plain.save_pretrained(tmp_path)
    kind = diffusers.FluxTransformer2DModel
    aimdo.configure(vram_limit="12MiB")
    # The recipe in docs/loading.md.
    with accelerate.init_empty_weights():
        transformer = kind.from_config(kind.load_config(tmp_path / "transformer")).eval()
    others = {name: copy.deepcopy(part) for name, part in plain.components.items()}
    pipeline = diffusers.FluxPipeline(**others | {"transformer": transformer})
    aimdo.offload(pipeline, checkpoint=tmp_path)
    unadapted = draw(plain.to(card.device))
    assert torch.equal(draw(pipeline), unadapted)

    donor = flux_pipeline().transformer
    donor.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    lora = {f"transformer.{k}": v for k, v in peft.get_peft_model_state_dict(donor).items()}
    changes = [
        lambda each: each.load_lora_weights(dict(lora)),
        lambda each: each.fuse_lora(components=["transformer"]),
        lambda each: each.unload_lora_weights(),
    ]
    for change in changes:
        change(plain), change(pipeline)
        with streaming(transformer):
            assert torch.equal(draw(pipeline), draw(plain))
    assert not torch.equal(draw(plain), unadapted)
