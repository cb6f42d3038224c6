"""Real libraries' models, at about half the memory that they need."""

import pytest
import torch
import transformers

import aimdo


def check_generation(model, inputs, card):
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    inputs = {name: tensor.to(card.device) for name, tensor in inputs.items()}
    expected = model.to(card.device).generate(**inputs, **options)
    limit = sum(parameter.nbytes for parameter in model.parameters()) // 2
    aimdo.configure(vram_limit=limit)
    got = aimdo.offload(model.cpu()).generate(**inputs, **options)

    assert model.device == card.device
    assert torch.equal(got.sequences, expected.sequences)
    assert torch.equal(torch.stack(got.logits), torch.stack(expected.logits))
    assert aimdo.stats().vram_bytes <= limit
    assert aimdo.stats(model).uploaded_bytes > len(got.logits) * limit


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_model_generates_the_same_tokens(card, name):
    inputs = transformers.AutoTokenizer.from_pretrained(name)("Once upon a", return_tensors="pt")
    check_generation(transformers.AutoModelForCausalLM.from_pretrained(name), inputs, card)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_random_model_generates_the_same_tokens(card, kind):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=2048, hidden_size=256, num_hidden_layers=12, num_attention_heads=4
    )
    config.update({"intermediate_size": 1024, "eos_token_id": None, "bos_token_id": None})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    check_generation(model, {"input_ids": torch.tensor([[5, 6, 7]])}, card)
