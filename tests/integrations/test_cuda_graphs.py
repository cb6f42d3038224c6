"""Real models in real graphs. compiler/test_graphs.py has what the simulator can show."""

import peft
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import StaticCache

import aimdo
from formats import QUANTISED
from support.models import MIB, plain_and_offloaded, plain_and_streaming, stack, streaming
from zoo import language_model, prompt

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch, untimed_kernels):
    """Counts them. The compiler's caches are emptied, since they never let go of a model."""
    aimdo.restore(aimdo.offload(stack(1)))  # so that ours goes round aimdo's
    count, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        replay(graph)
        count.append(1)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    counters.clear()
    yield count
    torch.compiler.reset()


def capture(run):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run()
    return graph, output


def decode_in_a_graph(model, card):
    cache, token = StaticCache(model.config, max_cache_len=32), prompt(card)[:, :1].clone()
    model(prompt(card), past_key_values=cache)
    graph, logits = capture(lambda: model(token, past_key_values=cache).logits)
    seen = []
    for _ in range(8):
        graph.replay()
        token.copy_(logits.argmax(-1))
        seen.append(logits.clone())
    return torch.cat(seen)


def llama(**options):
    return language_model(vocab_size=16384, **options).bfloat16()


@pytest.mark.parametrize("limit", [None, "14MiB"])
@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_decoding_in_a_graph(weight_form, card, limit, tied):
    plain, model = plain_and_offloaded(
        llama(tie_word_embeddings=tied, num_hidden_layers=10), card, limit
    )
    assert torch.equal(decode_in_a_graph(model, card), decode_in_a_graph(plain, card))
    assert (aimdo.stats(model).resident_bytes < aimdo.stats(model).weight_bytes) is bool(limit)


@pytest.mark.parametrize("name", ["gguf_q8_0", "nf4_saved", "layerwise_fp8"])
@torch.no_grad()
def test_quantised_layers_in_a_graph(card, tmp_path, name):
    published = QUANTISED[name](tmp_path)
    aimdo.configure(vram_limit="4MiB")
    outputs = []
    for model in (published.on_device(card), aimdo.offload(published.load_plain())):
        layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
        dtype = torch.float32 if "gguf" in name else torch.bfloat16
        x = torch.linspace(-1, 1, 4096, device=card.device, dtype=dtype).view(2, -1)
        inputs = [(layer, x[:, : layer.in_features].contiguous()) for layer in layers]
        graph, output = capture(lambda pairs=inputs: torch.cat([f(x) for f, x in pairs], 1))
        graph.replay()
        outputs.append(output.clone())
    assert torch.equal(*outputs)
    with streaming(model):
        for _ in range(3):
            graph.replay()


@pytest.mark.graph_trees
def test_generate_with_a_static_cache_captures_by_itself(weight_form, card, replays, caplog):
    plain, model = plain_and_offloaded(llama(num_hidden_layers=8), card, "14MiB")
    options = {"max_new_tokens": 12, "cache_implementation": "static", "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def generate(each):
        replays.clear()
        return torch.cat(each.generate(prompt(card), **options).logits), len(replays)

    for _ in range(3):
        (ours, count), (theirs, plain_count) = generate(model), generate(plain)
        assert torch.equal(ours, theirs)
        assert count == plain_count > 0
    before = aimdo.stats(model).uploaded_bytes
    generate(model)
    layers = sum(each.nbytes for each in plain.model.layers.parameters())
    assert 0 < aimdo.stats(model).uploaded_bytes - before < 12 * layers
    assert "without their CUDA graph" not in caplog.text
    aimdo.restore(model)


class Block(torch.nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, x):
        for part in self.parts:
            x = part(x).tanh()
        return x


@pytest.mark.graph_trees
@pytest.mark.parametrize("way", ["whole", "blocks"])
@torch.no_grad()
def test_compiled_code_captures_again_after_a_change(weight_form, card, replays, way):
    layers = stack(12)
    plain, model = plain_and_offloaded(
        Block(*(Block(*layers[at : at + 3]) for at in (0, 3, 6, 9))), card, None
    )
    for module in (plain, model) if way == "whole" else (*plain.parts, *model.parts):
        module.compile(mode="reduce-overhead")
    x = torch.randn(4, 512, device=card.device)

    def edit():
        for weight in (*plain.parameters(), *model.parameters()):
            weight.mul_(1.25)

    changes = [lambda: aimdo.configure(vram_limit=8 * MIB), edit]
    for change in [int, *changes, lambda: aimdo.offload(aimdo.restore(model))]:
        change()
        for _ in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            expected = plain(x).clone()
            replays.clear()
            torch.compiler.cudagraph_mark_step_begin()
            assert torch.equal(model(x), expected)
        assert replays
    aimdo.restore(model)


@pytest.mark.graph_trees
def test_lora_training_in_compiled_graphs(card, replays):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    pair = plain_and_streaming(
        peft.get_peft_model(language_model(num_hidden_layers=4), config), card
    )
    gradients = []
    for model in pair:
        compiled = torch.compile(model, mode="reduce-overhead")
        for _ in range(4):
            replays.clear()
            model.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            compiled(prompt(card), use_cache=False).logits.square().mean().backward()
        gradients.append([each.grad.clone() for each in model.parameters() if each.requires_grad])
        assert len(replays) >= 2
    assert all(map(torch.equal, *gradients))
    aimdo.restore(model)


def test_graphed_callable_goes_forward_and_backward(card):
    plain, model = plain_and_offloaded(stack().requires_grad_(False), card)
    x = torch.randn(4, 512, device=card.device, requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(model, (x.detach().clone().requires_grad_(),))
    with streaming(model):
        for _ in range(3):
            ours, theirs = (torch.autograd.grad(each(x).sum(), x)[0] for each in (graphed, plain))
            assert torch.equal(ours, theirs)
    del model.forward  # which holds the graphs
