"""transformers' mixtures of experts, in each of its implementations."""

import copy

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import aimdo
from aimdo_core.experts import locked_file
from support.files import gives_notice
from support.mixtures import locked_in_files, routed
from zoo import language_model

SLICES, CHOSEN, LAYERS = 16, 2, 3
SHAPE = {"num_hidden_layers": LAYERS, "num_experts_per_tok": CHOSEN}
LOCAL = {"num_local_experts": SLICES, "intermediate_size": 256}
FINE = {"moe_intermediate_size": 256}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
GROUPS = {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "num_key_value_heads": 4}
KINDS = {
    "qwen3_moe": FINE | {"num_experts": SLICES},
    "mixtral": LOCAL,
    "granitemoe": LOCAL,
    "deepseek_v3": FINE | LATENT | GROUPS | {"n_routed_experts": SLICES, "head_dim": 16},
    "gpt_oss": LOCAL,
}
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def mixture(kind, implementation):
    model = language_model(kind, **SHAPE, **KINDS[kind]).bfloat16()
    model.set_experts_implementation(implementation)
    return model


def expert_bytes(model):
    return sum(each.nbytes for each in model.parameters() if each.dim() == 3)


def leave_half_of_the_experts_out(model):
    size = sum(each.nbytes for each in model.parameters())
    aimdo.configure(vram_limit=size - expert_bytes(model) // 2)


def check_generation(plain, model, ids, tokens=4, **options):
    options |= GREEDY | {"min_new_tokens": tokens, "max_new_tokens": tokens}
    ours, theirs = (each.generate(ids.to(plain.device), **options) for each in (model, plain))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))


@torch.no_grad()
def check_tokens_move_only_their_experts(plain, model):
    for token in torch.arange(40, 43, device=plain.device).view(-1, 1, 1):
        before = aimdo.stats(model).uploaded_bytes
        assert torch.equal(model(token).logits, plain(token).logits)
        assert aimdo.stats(model).uploaded_bytes - before <= expert_bytes(plain) * CHOSEN / SLICES
    assert routed(model) == 2 * LAYERS


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_generates_the_same_and_a_token_moves_only_its_experts(card, kind, implementation):
    model = mixture(kind, implementation)
    plain = copy.deepcopy(model).to(card.device)
    leave_half_of_the_experts_out(model)
    aimdo.offload(model)
    check_generation(plain, model, torch.randint(3, 1000, (2, 20)))
    check_tokens_move_only_their_experts(plain, model)


def test_transformers_own_grouped_product(card, monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *given: False)
    model = mixture("qwen3_moe", "grouped_mm")
    plain = copy.deepcopy(model).to(card.device)
    leave_half_of_the_experts_out(model)
    check_generation(plain, aimdo.offload(model), torch.randint(3, 1000, (1, 8)))
    check_tokens_move_only_their_experts(plain, model)


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"pinned_limit": 0}], ids=str)
def test_published_folder_with_a_tensor_for_each_expert(card, tmp_path, options):
    mixture("qwen3_moe", "grouped_mm").save_pretrained(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path).to(card.device)
    leave_half_of_the_experts_out(plain)
    aimdo.configure(pinned_limit=options.get("pinned_limit"))
    model = aimdo.load(AutoModelForCausalLM, tmp_path, compress="compress" in options)
    for _ in range(2):
        check_generation(plain, model, torch.randint(3, 1000, (1, 140)), tokens=3)
    check_tokens_move_only_their_experts(plain, model)
    assert (aimdo.stats(model).saved_bytes > 0) == ("compress" in options)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_are_read_where_their_shards_have_them(card, tmp_path, monkeypatch, kind):
    """Their parts are neighbours, or lie apart, or a layer's are all one tensor."""
    if not gives_notice(tmp_path):
        pytest.skip("this file system grants no leases")
    monkeypatch.setattr(locked_file, "LEAST_MEAN_RUN_BYTES", 0)
    mixture(kind, "batched_mm").save_pretrained(tmp_path, max_shard_size="1500KB")
    options = {"experts_implementation": "batched_mm"}
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(card.device)
    leave_half_of_the_experts_out(plain)
    model = aimdo.load(AutoModelForCausalLM, tmp_path, **options)
    for _ in range(2):
        check_generation(plain, model, torch.randint(3, 1000, (1, 140)), tokens=3)
    check_tokens_move_only_their_experts(plain, model)
    assert locked_in_files(model) == 2 * LAYERS


@pytest.mark.slow
@torch.no_grad()
def test_compiled_decoding_goes_through_the_cache(card):
    torch.compiler.reset()
    model = mixture("qwen3_moe", "batched_mm")
    plain = copy.deepcopy(model).to(card.device)
    leave_half_of_the_experts_out(model)
    for each in (plain, aimdo.offload(model)):
        each.compile(options={"deterministic": True})
    for _ in range(2):
        model(torch.tensor([[7]], device=card.device))
    check_tokens_move_only_their_experts(plain, model)
    assert aimdo.stats(model).expert_hit_rate > 0


def test_experts_that_torchao_has_quantised(card):
    from torchao import quantization

    model = mixture("qwen3_moe", "eager")
    int8 = quantization.Int8WeightOnlyConfig(version=2)
    config = quantization.FqnToConfig({"re:.*experts\\.(gate_up|down)_proj": int8})
    quantization.quantize_(model, config, filter_fn=None)
    plain = copy.deepcopy(model).to(card.device)
    aimdo.configure(vram_limit="10MiB")
    check_generation(plain, aimdo.offload(model), torch.randint(3, 1000, (1, 4)))
    check_tokens_move_only_their_experts(plain, model)


def test_adapters_train_on_a_mixture(card, caplog):
    # As peft imports it, it may log an exception, whose frames pytest would keep.
    caplog.set_level("ERROR", "bitsandbytes")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(mixture("qwen3_moe", "grouped_mm").train(), config)
    model.gradient_checkpointing_enable()
    plain = copy.deepcopy(model).to(card.device)
    leave_half_of_the_experts_out(model)
    aimdo.offload(model)
    for length in (6, 140, 140):
        ids = torch.randint(3, 1000, (1, length), device=card.device)
        for each in (plain, model):
            each(ids, labels=ids).loss.backward()
    trained = [[p.grad for p in each.parameters() if p.requires_grad] for each in (plain, model)]
    assert all(map(torch.equal, *trained))
    assert routed(model) == 2 * LAYERS


@pytest.mark.hub
@pytest.mark.slow
def test_pretrained_mixture_writes_the_same_text_at_a_third_of_its_size(card):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    plain = AutoModelForCausalLM.from_pretrained(name).to(card.device)
    aimdo.configure(vram_limit=sum(each.nbytes for each in plain.parameters()) // 3)
    model = aimdo.load(AutoModelForCausalLM, name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    check_generation(plain, model, prompt["input_ids"][:, -16:], tokens=20)
    figures = aimdo.stats(model)
    assert figures.vram_bytes <= figures.weight_bytes / 2.9
    assert figures.expert_hit_rate > 0.35
    assert figures.expert_bytes_per_pass < 0.65 * expert_bytes(plain) * 8 / 32
