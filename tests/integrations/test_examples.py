"""The scripts in examples/, with models that do not fit the limit."""

import re
import runpy
import sys
from pathlib import Path

import diffusers
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

import aimdo
from zoo import flux_pipeline

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(card, monkeypatch, capsys):
    """In this process, since importing the libraries again would take most of the time."""

    def run(name, *arguments, limit=None):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        aimdo.configure(vram_limit=limit)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def mebibytes(label, output):
    return float(re.search(rf"^{label} +([\d.]+) MiB$", output, re.MULTILINE)[1])


@pytest.mark.hub
def test_text_example_answers_a_question(run_example):
    question = ["--prompt", "What is the capital of France?", "--tokens", "8"]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output = run_example("generate_text.py", model, *question, limit="160MiB")
    assert output.startswith("The capital of France is Paris.")
    assert 0 < mebibytes("Resident", output) < 160 < mebibytes("Weights", output)


@pytest.mark.hub
@pytest.mark.parametrize("draft", ["HuggingFaceTB/SmolLM2-135M-Instruct", "prompt"])
def test_draft_example_takes_fewer_passes_than_tokens(run_example, draft):
    sentence = "The quick brown fox jumps over the lazy dog"
    options = ["--draft", draft, "--prompt", f"Repeat this: {sentence}.", "--tokens", "9"]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output = run_example("generate_with_a_draft.py", model, *options, limit="400MiB")
    tokens, passes = map(int, re.search(r"(\d+) tokens took (\d+) passes", output).groups())
    assert output.startswith(sentence)
    assert passes < tokens - 2


@pytest.mark.hub
def test_example_in_the_readme(run_example, tmp_path):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text())
    script = tmp_path / "readme.py"
    script.write_text(re.sub(r"Qwen/[\w.-]+", "HuggingFaceTB/SmolLM2-135M-Instruct", code))
    output = run_example(script, limit="160MiB")
    assert output.startswith("The capital of France is Paris")
    assert 0 < mebibytes("Resident", output) < 160 < mebibytes("Weights", output)


def test_image_example_draws_what_the_plain_pipeline_does(run_example, card, tmp_path):
    folder, picture = tmp_path / "model", tmp_path / "cat.png"
    flux_pipeline().save_pretrained(folder)
    options = ["--prompt", "a cat", "--steps", "2", "--size", "16", "--output", picture]
    output = run_example("generate_image.py", folder, *options, limit="8MiB")
    assert mebibytes("VRAM held", output) <= 8 < mebibytes("Uploaded so far", output)

    plain = diffusers.FluxPipeline.from_pretrained(folder, dtype=torch.bfloat16).to(card.device)
    generator = torch.Generator().manual_seed(0)
    (expected,) = plain("a cat", height=16, width=16, num_inference_steps=2, generator=generator)[0]
    assert len(expected.getcolors()) > 100
    with PIL.Image.open(picture) as drawn:
        assert drawn.tobytes() == expected.tobytes()


@pytest.mark.hub
@pytest.mark.slow
def test_training_example_learns_its_text(run_example, tmp_path):
    (text := tmp_path / "text.txt").write_text("Offloading may cost time, but never a result.")
    options = ["--text", text, "--steps", 2, "--output", tmp_path / "tuned"]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output = run_example("fine_tune.py", model, *options, limit="160MiB")
    first, second = map(float, re.findall(r"loss ([\d.]+)", output))
    assert second < first
    assert len(load_file(tmp_path / "tuned/model.safetensors")) == 272


def test_vbar_example_uploads_only_what_was_evicted(run_example):
    output = run_example("vbar_layers.py")
    assert re.findall(r"uploaded (\d+) of 16", output) == ["16", "0", "8", "8", "0"]
    assert output.count("the output is right") == 5
