"""Real libraries' caches and activations on a card that is too small for them."""

import copy
import weakref

import pytest
import torch
import transformers
from diffusers import AutoencoderKL
from torch import nn
from torch.nn import functional

import aimdo
from aimdo_core.torch_compat.storage_layout import address_of
from support.spilling import in_ram, moved_bytes, on_small_card

pytestmark = pytest.mark.spills
LAYERS, HEADS, HEAD_WIDTH = 8, 16, 128


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "head_dim": HEAD_WIDTH}
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS, num_attention_heads=HEADS, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def storages_in_ram(card, cache):
    held = (each for layer in cache.layers for each in (layer.keys, layer.values))
    return [each.untyped_storage() for each in held if in_ram(card, each)]


def places_in_ram(card, cache):
    return list(map(address_of, storages_in_ram(card, cache)))


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static", "disable_compile": True}, {"num_beams": 2}],
    ids=["dynamic", "static", "beams"],
)
def test_generation_whose_cache_outgrows_the_card(card, options):
    """Each layer's keys take about a unit and a quarter, so the cache takes 20."""
    batch = 2 * card.unit // (1 << 20) // options.get("num_beams", 1)
    prompt = torch.randint(0, 64, (batch, 80)).to(card.device)
    wanted = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}

    def run(model):
        output = model.generate(prompt, max_new_tokens=4, **wanted, **options)
        places.append(
            [
                in_ram(card, each)
                for layer in output.past_key_values.layers
                for each in (layer.keys, layer.values)
            ]
        )
        return torch.stack(output.logits).cpu()

    model, places = llama(), []
    expected = on_small_card(card, model, run, 16)
    with card.counting_tensors():
        assert torch.equal(run(model), expected)
    assert 1 <= sum(places[1]) <= 12


@pytest.mark.usefixtures("large_units")
@torch.no_grad()
def test_growing_cache_keeps_its_old_rows_in_ram_and_its_copies_apart(card):
    prompt = torch.randint(0, 64, (2 * card.unit // (1 << 20), 96)).to(card.device)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        step = lambda cache, at: model(prompt[:, at : at + 1], past_key_values=cache).logits.cpu()  # noqa: E731
        model(prompt, past_key_values=cache)
        outputs = [step(cache, at) for at in range(5)]
        before = places_in_ram(card, cache)
        moved = moved_bytes(card) if card.context.spilling else 0
        outputs.append(step(cache, 3))
        moved = card.context.spilling and moved_bytes(card) - moved
        steady.append((before, places_in_ram(card, cache), moved))

        twin = copy.copy(cache)
        twin.layers = list(map(copy.copy, cache.layers))
        outputs += [step(cache, 4), step(twin, 5), step(cache, 6)]
        longer = [layer.keys for layer in cache.layers]
        cache.crop(-2)
        outputs.append(step(cache, 7))
        return [*outputs, *(each.cpu().clone() for each in longer)]

    model, steady = llama(), []
    expected = on_small_card(card, model, run, 18)
    assert all(map(torch.equal, run(model), expected))
    before, after, moved = steady[1]
    assert (after, moved) == (before, 0)
    assert 4 <= len(after) <= 12


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_reordered_beams_stay_in_their_ram_unless_it_can_still_be_read(card, kind):
    beams = 2 * card.unit // (1 << 20)
    prompt = torch.randint(0, 64, (1, 96)).repeat(beams, 1).to(card.device)
    tokens = torch.randint(0, 64, (7, beams, 1)).to(card.device)
    orders = [torch.arange(beams).flip(0), torch.zeros(beams).long()] * 5

    def run(model):
        config, outputs = model.config, []
        is_static = kind == "static"
        cache = (transformers.StaticCache if is_static else transformers.DynamicCache)(
            config=config, **{"max_cache_len": 108} if is_static else {}
        )
        model(prompt, past_key_values=cache)
        for at, token in enumerate(tokens):
            outputs.append(model(token, past_key_values=cache).logits.cpu())
            if at == 3:
                blocks[:] = map(weakref.ref, storages_in_ram(card, cache))
            lasted.append([each() in storages_in_ram(card, cache) for each in blocks])
            earlier = [layer.keys[1:] for layer in cache.layers] if at == 6 else []
            cache.reorder_cache(orders[at].to(card.device))
        kept = (*earlier, *(layer.values for layer in cache.layers))
        return [*outputs, *(each.cpu().clone() for each in kept)]

    model, blocks, lasted = llama(), [], []
    expected = on_small_card(card, model, run, 22)
    with card.counting_tensors():
        assert all(map(torch.equal, run(model), expected))
    assert 2 <= len(lasted[-1]) <= 12
    assert all(lasted[-1])


class HandWritten(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(HEAD_WIDTH, HEAD_WIDTH) for _ in range(12))
        self.length, self.cache = length, {}

    def forward(self, x, position):
        for index, layer in enumerate(self.layers):
            if index not in self.cache:
                self.cache[index] = x.new_zeros(1, 1, self.length, HEAD_WIDTH)
            self.cache[index][:, :, position] = x = layer(x)
            keys = self.cache[index]
            x = x + functional.scaled_dot_product_attention(x[None], keys, keys)[0]
        return x


@pytest.mark.usefixtures("large_units")
def test_cache_keeps_what_fits_and_only_its_new_rows_are_written_back(card):
    model = HandWritten(2 * card.unit // (4 * HEAD_WIDTH))
    x = torch.randn(1, 1, HEAD_WIDTH).to(card.device)
    expected = on_small_card(card, model, lambda model: [model(x, at) for at in range(6)], 17)
    with torch.no_grad():
        outputs = [model(x, at) for at in range(5)]
        places, before = [in_ram(card, each) for each in model.cache.values()], moved_bytes(card)
        outputs.append(model(x, 5))
    assert all(map(torch.equal, outputs, expected))
    assert 4 <= sum(places) <= 7
    assert places == [in_ram(card, each) for each in model.cache.values()]
    assert moved_bytes(card) - before == sum(places) * 2 * card.unit  # to the device, and not back

    card.give_back()
    with torch.no_grad():
        for at in range(6, 10):
            model(x, at)
    assert aimdo.stats().spilled_bytes == 0


@pytest.mark.usefixtures("large_units")
@torch.no_grad()
def test_cache_leaves_a_large_head_its_room_from_one_token_to_the_next(card):
    model = HandWritten(2 * card.unit // (4 * HEAD_WIDTH))
    model.head = nn.Linear(HEAD_WIDTH, 12 * card.unit // (4 * HEAD_WIDTH), bias=False)
    model.register_forward_hook(lambda model, _, x: model.head(x))
    x, places = torch.randn(1, 1, HEAD_WIDTH).to(card.device), []
    for expected in on_small_card(card, model, lambda model: [model(x, 0) for _ in range(8)], 24):
        assert torch.equal(model(x, 0), expected)
        places.append([address_of(each.untyped_storage()) for each in model.cache.values()])
    assert places[3:] == places[3:4] * 5
    assert 5 <= sum(in_ram(card, each) for each in model.cache.values()) <= 8


def test_untiled_vae_decodes_in_a_third_of_its_peak(card):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "block_out_channels": [64] * 3}
    vae = AutoencoderKL(up_block_types=["UpDecoderBlock2D"] * 3, norm_num_groups=4, **blocks).eval()
    side = int((card.unit // 1024) ** 0.5)
    latents = torch.randn(1, 4, side, side).to(card.device)
    expected = on_small_card(card, vae, lambda vae: vae.decode(latents).sample, 7)
    with torch.no_grad(), card.counting_tensors():
        assert torch.equal(vae.decode(latents).sample, expected)
    assert aimdo.stats(vae).verdict == "spill"


def test_free_memory_counts_what_weights_would_give_up(card, monkeypatch):
    from aimdo_core.integrations import free_memory

    model = aimdo.offload(nn.Linear(1024, 2 * card.unit // 1024))
    model(torch.ones(1, 1024, device=card.device))
    total = card.context.total_bytes
    for asked in ((), (0,), ("cuda:0",), (torch.device("cuda"),)):
        free = free_memory._with_weights(lambda *_: (100, total), *asked)[0]
        assert free - 100 == aimdo.stats(model).vram_bytes >= 8 * card.unit
    assert free_memory._with_weights(lambda *_: (100, total), 1) == (100, total)


@pytest.mark.gpu
def test_continuous_batching_finds_room_on_a_warm_model(card):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    with torch.device("cuda"):
        config = transformers.LlamaConfig(num_hidden_layers=32, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    aimdo.offload(model.eval().cpu())
    card.leave_free(3 << 30)
    model.generate(torch.ones(1, 8, device="cuda").long(), max_new_tokens=4)
    settings = transformers.GenerationConfig(max_new_tokens=16, eos_token_id=-1, pad_token_id=0)
    with model.continuous_batching_context_manager(generation_config=settings) as manager:
        manager.add_request(list(range(3, 2003)))
        result = manager.get_result(timeout=60)
    assert len(result.generated_tokens) == 16, result.error
