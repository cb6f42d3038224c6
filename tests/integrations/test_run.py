"""`aimdo run`, on the lines that model cards have."""

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from formats import logits, mixture
from support.models import run_python
from zoo import flux_pipeline

SCRIPT = """
import sys
import aimdo, diffusers, torch, transformers
from accelerate import cpu_offload, init_empty_weights, load_checkpoint_and_dispatch
from aimdo_core.loading import pending
from aimdo_core.modules.inventory import weights_of
from aimdo_core.modules.targets import modules_of

folder, results = sys.argv[1], []
pending.BYTES_PER_SCAN = 1

def check(target):
    weights = weights_of(modules_of(target).values())
    assert weights and not any(weight.is_in_ram for weight in weights)
    assert aimdo.stats(target).kept_names == ()

def language_model(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/text", **options)

def by_accelerate():
    with init_empty_weights():
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
    return load_checkpoint_and_dispatch(model, f"{folder}/layers.safetensors", device_map="auto")

check(layers := by_accelerate())
assert layers(torch.ones(512)).is_cpu and len(layers.hf_device_map) == 1

for load in (
    lambda: cpu_offload(language_model(), "cuda"),
    lambda: language_model(device_map="auto"),
    lambda: language_model(device_map={"": 0}),
    lambda: language_model().to("cuda"),
):
    check(model := load())
    results.append(model(torch.tensor([[5, 6, 7, 90]], device=model.device)).logits)
on_host = language_model()
assert on_host(torch.tensor([[5]])).logits.is_cpu and not aimdo.stats(on_host).weight_bytes

for options, place in (
    ({}, lambda pipe: pipe.to("cuda")),
    ({}, lambda pipe: pipe.enable_model_cpu_offload()),
    ({}, lambda pipe: pipe.enable_sequential_cpu_offload(gpu_id=0)),
    ({}, lambda pipe: pipe.enable_group_offload(torch.device("cuda"), offload_type="leaf_level")),
    ({"device_map": "cuda"}, lambda pipe: None),
):
    pipe = diffusers.FluxPipeline.from_pretrained(f"{folder}/image", **options)
    place(pipe)
    check(pipe)
    size, generator = {"height": 16, "width": 16}, torch.Generator().manual_seed(0)
    image = pipe("a cat", num_inference_steps=2, generator=generator, output_type="pt", **size)
    results += image[0]

for turn_on in (diffusers.ModelMixin.enable_group_offload, diffusers.hooks.apply_group_offloading):
    model = diffusers.FluxTransformer2DModel.from_pretrained(f"{folder}/image/transformer")
    turn_on(model, onload_device=torch.device("cuda"), offload_type="leaf_level")
    check(model)

from support.cards import open_card
card = open_card()
if card.can_be_crowded:
    tiles = (1, 1, 8, card.unit >> 17)  # which make each of the decoder's activations 4 units
    pipe.vae.decoder.mid_block.attentions[0] = None  # which is slow at this size
    paint = lambda: pipe(
        "a cat", num_inference_steps=1, generator=generator.manual_seed(0), output_type="pt", **size
    )[0]
    pipe.vae.decoder.conv_in.register_forward_hook(lambda *seen: seen[2].repeat(tiles))
    expected = paint()
    aimdo.configure(headroom=card.unit, vram_limit="4MiB")
    card.leave_free(6 * card.unit)
    assert torch.equal(paint(), expected) and aimdo.stats(pipe).verdict == "spill"
torch.save(results, f"{folder}/results")
"""


@torch.no_grad()
@pytest.mark.slow
def test_model_cards_run_unchanged(card, tmp_path):
    text = logits(mixture(tmp_path / "text").on_device(card), card.device)
    flux_pipeline().save_pretrained(tmp_path / "image")
    pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path / "image").to(card.device)
    options = {"height": 16, "width": 16, "generator": torch.Generator().manual_seed(0)}
    (image,) = pipeline("a cat", num_inference_steps=2, output_type="pt", **options)[0]

    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
    save_file(layers.state_dict(), tmp_path / "layers.safetensors", {"format": "pt"})
    (tmp_path / "card.py").write_text(SCRIPT)
    result = run_python("-m", "aimdo", "run", "--vram-limit=8MiB", tmp_path / "card.py", tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    results = torch.load(tmp_path / "results")
    assert all(torch.equal(*pair) for pair in zip(results, [text] * 4 + [image] * 5, strict=True))
