"""peft's LoRA on fused experts, which adds its update to a whole stack in every call."""

import copy
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import aimdo
from aimdo_core.base.errors import warnings_given
from aimdo_core.experts.cached_stack import CachedStack
from aimdo_core.tensor import adapted
from aimdo_core.torch_compat.plain_tensors import bytes_of
from support import mixtures
from support.graphs import capturing
from support.mixtures import routed

SLICES, CHOSEN, LAYERS = 16, 2, 2
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
SHAPE |= {"num_hidden_layers": LAYERS, "num_experts_per_tok": CHOSEN, "intermediate_size": 256}
TOKENS = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
KINDS = {
    "qwen3_moe": {"num_experts": SLICES, "moe_intermediate_size": 256},
    "mixtral": {"num_local_experts": SLICES},
    "gpt_oss": {"num_local_experts": SLICES},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERT_BYTES = LAYERS * SLICES * 3 * 256 * 128 * 2


@pytest.fixture(autouse=True)
def surroundings(caplog, monkeypatch):
    # As peft imports it, it may log an exception, whose frames pytest would keep.
    caplog.set_level("ERROR", "bitsandbytes")
    allocate = CachedStack._allocate

    def full_of_nans(*given):
        """Or a slice that was not brought might be right by chance, from an earlier pass."""
        storage = allocate(*given)
        bytes_of(storage).fill_(255)
        return storage

    monkeypatch.setattr(CachedStack, "_allocate", full_of_nans)


def lora(targets=STACKS):
    return peft.LoraConfig(
        r=8, target_modules=[], target_parameters=targets, init_lora_weights=False
    )


def with_lora(model, targets=STACKS, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora(targets), **options)


def pair_of(card, implementation, kind="qwen3_moe", *, late=False, adapt=with_lora):
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **TOKENS, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.set_experts_implementation(implementation)
    plain = adapt(copy.deepcopy(model).to(card.device))
    aimdo.configure(vram_limit=EXPERT_BYTES * 2 // 3)
    return plain, adapt(aimdo.offload(model)) if late else aimdo.offload(adapt(model))


def complaints():
    return [each for each in warnings_given() if "adapter on fused experts" in each]


def check_pass(plain, model, length):
    ids = torch.randint(3, 128, (1, length)).to(plain.device)
    before = aimdo.stats(model).uploaded_bytes
    assert torch.equal(model(ids).logits, plain(ids).logits)
    return aimdo.stats(model).uploaded_bytes - before


def check_cache_is_kept(plain, model):
    for length in (5, 1):
        check_pass(plain, model, length)
    assert check_pass(plain, model, 1) <= EXPERT_BYTES * CHOSEN / SLICES
    assert routed(model) == 2 * LAYERS
    assert aimdo.stats(model).expert_hit_rate is not None
    assert complaints() == []


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize(
    ("kind", "late", "mode"),
    [
        ("qwen3_moe", False, torch.no_grad),
        ("mixtral", True, torch.no_grad),
        ("gpt_oss", True, torch.inference_mode),
    ],
    ids=["qwen3_moe-before", "mixtral-after", "gpt_oss-after"],
)
def test_token_moves_only_its_experts(card, implementation, kind, late, mode):
    pair = pair_of(card, implementation, kind, late=late)
    with mode():
        check_cache_is_kept(*pair)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@torch.no_grad()
def test_long_prompt_adapts_each_stack_once(card, monkeypatch, implementation):
    pair, runs, compute = pair_of(card, implementation), [], adapted._compute
    monkeypatch.setattr(adapted, "_compute", lambda *given: runs.append(1) or compute(*given))
    for _ in range(2):  # the second sends each stack ahead
        check_pass(*pair, 140)
    assert len(runs) == 2 * 2 * LAYERS
    assert complaints() == []


@torch.no_grad()
def test_two_adapters_at_once(card):
    def with_two(model):
        model = with_lora(model)
        model.add_adapter("other", lora())
        model.base_model.set_adapter(["default", "other"])
        return model

    check_cache_is_kept(*pair_of(card, "grouped_mm", adapt=with_two))


def test_frozen_adapter_that_is_offloaded_too_needs_no_grad_mode(card):
    def frozen(model):
        return with_lora(model, autocast_adapter_dtype=False).requires_grad_(False)

    plain, model = pair_of(card, "batched_mm", adapt=frozen)
    factors = [each for name, each in model.named_parameters() if "lora_" in name]
    assert any(type(each) is not nn.Parameter for each in factors)
    check_cache_is_kept(plain, model)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_training_between_tokens_gives_the_same_gradients(card, implementation):
    pair = pair_of(card, implementation)
    with torch.no_grad():
        check_pass(*pair, 1)
    ids = torch.randint(3, 128, (1, 3)).to(card.device)
    trained = [[p for p in each.parameters() if p.requires_grad] for each in pair]
    for each, parameters in zip(pair, trained, strict=True):
        each(ids, labels=ids).loss.backward()
        torch.optim.SGD(parameters, lr=1).step()
    for expected, got in zip(*trained, strict=True):
        assert expected.grad.any()
        assert torch.equal(got.grad, expected.grad)
    with torch.no_grad():
        check_cache_is_kept(*pair)


class Experts(nn.Module):
    """It routes for itself, so that its arguments give no hint."""

    def __init__(self, way, dtype):
        super().__init__()
        self.way = way
        self.stack = nn.Parameter(torch.randn(32, 512 // dtype.itemsize, 256).to(dtype))
        self.small = nn.Parameter(torch.randn(32, 8, 8))

    def forward(self, x, hint=None):
        return self.way(x, self.stack, torch.arange(3, 10, 6, device=x.device))


class TwoLayers(nn.ModuleList):
    def forward(self, *given):
        return torch.stack([layer(*given) for layer in self])


def own_pair(card, way, dtype=torch.bfloat16, targets=("stack",)):
    """With room for one of its stacks."""
    model = TwoLayers([Experts(way, dtype), Experts(way, dtype)])
    peft.inject_adapter_in_model(lora(list(targets)), model)
    plain = copy.deepcopy(model).to(card.device)
    aimdo.configure(vram_limit="4MiB")
    return plain, aimdo.offload(model)


def check_own(card, pair, *hints, dtype=torch.bfloat16):
    x = torch.randn(2, 256).to(card.device, dtype)
    before = aimdo.stats(pair[1]).uploaded_bytes
    assert torch.equal(pair[1](x, *hints), pair[0](x, *hints))
    return aimdo.stats(pair[1]).uploaded_bytes - before


@pytest.mark.parametrize("way", mixtures.WAYS)
@torch.no_grad()
def test_each_way_to_read_a_stack_with_no_hint_or_a_wrong_one(card, way):
    pair = own_pair(card, way)
    for hints in ((), (torch.tensor([-70, 5, 900], device=card.device),)):
        assert check_own(card, pair, *hints) < 2 << 20  # a quarter of the stacks
    assert (routed(pair[1]), complaints()) == (2, [])


@torch.no_grad()
def test_adapter_of_a_small_parameter_may_wrap_that_of_a_stack(card):
    pair = own_pair(card, mixtures.by_index, targets=("stack", "small"))
    assert pair[1][0].parameter_name == "small"
    check_own(card, pair)
    assert (routed(pair[1]), complaints()) == (2, [])


def by_writing(x, weight, ids):
    weight[3].mul_(2)
    return mixtures.by_index(x, weight, ids)


def by_every_slice(x, weight, ids):
    return torch.stack([functional.linear(x, each) for each in weight])


def by_cast(x, weight, ids):
    return mixtures.by_index(x, weight.to(x.dtype), ids)


@pytest.mark.parametrize(
    ("way", "dtype"),
    [
        (mixtures.by_whole, torch.bfloat16),
        (by_writing, torch.bfloat16),
        (by_every_slice, torch.bfloat16),
        (by_cast, torch.float8_e4m3fn),
    ],
    ids=["einsum", "write", "loop", "fp8"],
)
@torch.no_grad()
def test_other_uses_get_the_whole_stack_and_one_warning(card, way, dtype):
    pair = own_pair(card, way, dtype)
    for layer in (*pair[0], *pair[1]):  # as get_peft_model does
        layer.lora_A.float()
        layer.lora_B.float()
    for _ in range(2):
        check_own(card, pair)
    assert len(complaints()) == 1


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_result_that_outlasts_the_call_keeps_its_values(card, autocast):
    seen = []

    def keeping(x, weight, ids):
        seen.append(weight)
        return mixtures.by_index(x, weight, ids)

    pair = own_pair(card, keeping, torch.float32)
    with torch.autocast(card.device.type, torch.bfloat16) if autocast else nullcontext():
        check_own(card, pair, dtype=torch.float32)
    for each in pair[1].parameters():
        each.zero_()
    assert torch.equal(seen[0], seen[2])


@torch.no_grad()
def test_compiled_adapter_is_right_and_warns(card):
    torch.compiler.reset()
    pair = own_pair(card, mixtures.by_index)
    aimdo.configure(vram_limit="6MiB")  # one operator reads a whole stack and the adapter
    pair[1].compile(backend="eager")
    check_own(card, pair)
    assert ["torch.compile" in each for each in complaints()] == [True]


@pytest.mark.gpu
@torch.no_grad()
def test_graph_follows_the_routing_of_each_replay(card):
    ids, x = (
        torch.tensor([3, 9], device=card.device),
        torch.randn(2, 256).to(card.device).bfloat16(),
    )
    plain, model = own_pair(card, lambda x, weight, _: mixtures.by_index(x, weight, ids))
    for _ in range(3):
        model(x)
    with capturing(card) as graph:
        result = model(x)
    for chosen in ([3, 9], [30, 1]):
        ids.copy_(torch.tensor(chosen))
        graph.replay()
        assert torch.equal(result, plain(x))
    assert (routed(model), complaints()) == (2, [])
