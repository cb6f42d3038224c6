"""Speculative decoding through transformers: the same tokens, and one upload for each pass."""

import copy

import pytest
import torch

import aimdo
from zoo import language_model, prompt

TOKENS = 48
OPTIONS = {"max_new_tokens": TOKENS, "do_sample": False}
OPTIONS |= {"output_logits": True, "return_dict_in_generate": True}


def models():
    """Its first layer is the draft. The context and the other layers add little, so drafts hold."""
    model = language_model(num_hidden_layers=12, eos_token_id=None)
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02 if index else 1
    draft = language_model(num_hidden_layers=1, eos_token_id=None)
    draft.load_state_dict(model.state_dict(), strict=False)
    return model, draft


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("drafter", ["loaded_first", "to_a_full_card", "prompt"])
def test_draft_stays_resident_and_a_pass_checks_all_its_tokens(card, drafter):
    model, draft = models()
    draft.generation_config.update(num_assistant_tokens=6, assistant_confidence_threshold=0.0)
    plain, plain_draft = (copy.deepcopy(each).to(card.device) for each in (model, draft))
    aimdo.configure(vram_limit=size_of(model) // 2 + size_of(draft))
    for each in (draft, model) if drafter == "loaded_first" else (model, draft):
        aimdo.offload(each).generate(prompt(card), max_new_tokens=4)
    # So that the answer quotes it.
    quoted = torch.cat([plain.generate(prompt(card), **OPTIONS).sequences, prompt(card)], 1)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(aimdo.stats(draft).uploaded_bytes))

    def generate(large, small):
        how = {"prompt_lookup_num_tokens": 8} if drafter == "prompt" else {"assistant_model": small}
        return large.generate(quoted, **OPTIONS, **how)

    generate(model, draft)
    before = aimdo.stats(model).uploaded_bytes
    passes.clear()
    ours, theirs = generate(model, draft), generate(plain, plain_draft)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert all(map(torch.equal, ours.logits, theirs.logits))
    assert len(passes) < 0.9 * TOKENS
    assert 0 < aimdo.stats(model).uploaded_bytes - before < 0.7 * size_of(model) * len(passes)
    # A call may end with passes of the large model alone, which then takes the draft's room.
    assert len(set(passes[1:])) == 1
