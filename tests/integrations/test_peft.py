"""Adapters that come, go and are trained after offloading."""

import copy

import peft
import pytest
import torch

import aimdo
from support.models import plain_and_streaming, streaming
from zoo import language_model, prompt

pytestmark = pytest.mark.usefixtures("weight_form")


def lora(**options):
    targets = ["q_proj", "down_proj", "embed_tokens"]
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


@pytest.mark.parametrize("source", ["memory", "file"])
@torch.no_grad()
def test_adapters_are_loaded_switched_merged_and_unloaded(card, tmp_path, source):
    for name, options in {"a": {}, "b": {"use_dora": True}}.items():
        peft.get_peft_model(language_model(), lora(**options)).save_pretrained(tmp_path / name)
    plain, model = plain_and_streaming(language_model(), card)
    if source == "file":
        plain.save_pretrained(tmp_path)
        aimdo.restore(model).model.layers.to("meta")
        aimdo.offload(model, checkpoint=tmp_path)
    pair, outputs = [plain, model], set()
    steps = [
        lambda each: peft.PeftModel.from_pretrained(each, tmp_path / "a", "a"),
        lambda each: each.load_adapter(tmp_path / "b", "b"),
        lambda each: each.set_adapter("b"),
        lambda each: each.merge_adapter(),
        lambda each: each.unmerge_adapter(),
        lambda each: each.set_adapter("a"),
        lambda each: each.delete_adapter("b"),
        lambda each: each.save_pretrained(tmp_path / "again"),
        lambda each: each.merge_and_unload(safe_merge=True),
        lambda each: peft.PeftModel.from_pretrained(each, tmp_path / "b"),
        lambda each: each.unload(),
    ]
    for step in steps:
        for index, each in enumerate(pair):
            result = step(each)
            pair[index] = result if isinstance(result, torch.nn.Module) else each
        expected = pair[0](prompt(card)).logits
        with streaming(pair[1]):
            for _ in range(2):
                assert torch.equal(pair[1](prompt(card)).logits, expected)
        outputs.add(expected.sum().item())
    assert len(outputs) >= 3
    assert aimdo.stats(pair[1]).kept_names == ()


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "plain"])
def test_training_an_adapter_gives_the_same_gradients(card, checkpointing):
    pair = plain_and_streaming(language_model(attn_implementation="eager"), card)
    trained = []
    for each in pair:
        torch.manual_seed(0)
        if checkpointing:
            each.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        adapted = peft.get_peft_model(each, lora()).train()
        parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(parameters)
        for _ in range(3):
            optimiser.zero_grad()
            adapted(prompt(card), labels=prompt(card)).loss.backward()
            optimiser.step()
        trained.append(parameters)
    for expected, got in zip(*trained, strict=True):
        assert expected.grad.any()
        assert torch.equal(got.grad, expected.grad)
        assert torch.equal(got, expected)
    figures = aimdo.stats(pair[1])
    assert figures.uploaded_bytes > 3 * figures.weight_bytes


@pytest.mark.parametrize("source", ["memory", "file"])
@torch.no_grad()
def test_adapter_with_a_tied_module_loads_with_low_memory_use(card, tmp_path, source):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["lm_head"]
    )
    base = language_model(tie_word_embeddings=True)
    base.save_pretrained(tmp_path / "base")
    peft.get_peft_model(copy.deepcopy(base), config).save_pretrained(tmp_path / "adapter")
    plain, model = plain_and_streaming(base, card)
    if source == "file":
        model = aimdo.load(type(base), tmp_path / "base")
    expected, found = (
        peft.PeftModel.from_pretrained(each, tmp_path / "adapter", low_cpu_mem_usage=True)
        for each in (plain, model)
    )
    assert torch.equal(found(prompt(card)).logits, expected(prompt(card)).logits)
