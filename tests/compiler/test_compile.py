"""torch.compile gives the compiled plain model's results, whatever is resident."""

import re

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import aimdo
from aimdo_core.tensor.offloaded import OffloadedTensor
from support.models import MIB, plain_and_offloaded, streaming

pytestmark = [
    pytest.mark.no_fake_driver,
    pytest.mark.slow_without_gpu,
    pytest.mark.usefixtures("weight_form"),
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(512), nn.Linear(512, 512)
        self.down = nn.Parameter(torch.randn(512, 512) / 23)

    def forward(self, x):
        return x + functional.gelu(self.up(self.norm(x))) @ self.down.T + self.down[: len(x)]


@pytest.fixture
def pair(card):
    torch.compiler.reset()
    counters.clear()
    pair = plain_and_offloaded(nn.Sequential(*(Block() for _ in range(4))).bfloat16(), card, "2MiB")
    yield pair
    aimdo.restore(pair[1])  # the compiler's caches never let go of a model


@pytest.fixture
def x(card):
    return torch.randn(8, 512, device=card.device, dtype=torch.bfloat16)


def compile_in_place(model):
    model.compile(fullgraph=True)
    return model


def with_code(run):
    """Its result, and what the compiler generated for it, less comments."""
    result, modules = run_and_get_code(run)
    assert modules
    return result, [re.sub(r"# .*", "", module) for module in modules]


WAYS = {
    "model": lambda model: torch.compile(model, fullgraph=True),
    "in_place": compile_in_place,
    "blocks": lambda model: nn.Sequential(*map(compile_in_place, model)),
}


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_results_equal_and_one_graph_serves_every_residency(weight_form, pair, x, way):
    plain, model = map(WAYS[way], pair)
    expected, kernels = with_code(lambda: plain(x))
    counters.clear()
    with streaming(model):
        result, ours = with_code(lambda: model(x))
    assert torch.equal(result, expected)
    assert ours == kernels
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert (aimdo.stats(model).saved_bytes > 0) == (weight_form == "packed")
    for limit in (None, "2MiB", None):
        aimdo.configure(vram_limit=limit)
        for _ in range(4):
            assert torch.equal(model(x), expected)
    assert aimdo.stats(model).resident_bytes == 4 * MIB
    assert counters["stats"]["unique_graphs"] == 1


@torch.no_grad()
def test_compiled_before_offloading_and_run_after_restoring(card, x):
    model = Block().bfloat16().to(card.device)
    compiled = torch.compile(model, fullgraph=True)
    expected = compiled(x)
    aimdo.offload(model)
    assert torch.equal(compiled(x), expected)
    assert aimdo.stats(model).resident_bytes == MIB
    aimdo.restore(model).to(card.device)
    assert torch.equal(compiled(x), expected)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_gradients_equal_and_no_weight_is_held_for_backward(pair, x, backend):
    saved, gradients = [], []
    for each in pair:
        each.requires_grad_(False)[0].norm.requires_grad_()
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = torch.compile(each, backend=backend, fullgraph=True)(x)
        output.float().square().sum().backward()
        gradients.append(each[0].norm.weight.grad)
    assert torch.equal(*gradients)
    assert saved
    # Inductor saves views of the weights, which hold no memory.
    lazy = OffloadedTensor if backend == "inductor" else ()
    assert all(isinstance(each, lazy) or each.numel() < 512 * 512 for each in saved)


@torch.no_grad()
def test_compiled_code_sees_later_writes_and_may_write_and_return_views(pair, x):
    def step(model):
        model[1].down.mul_(2)
        return model(x), model[2].down[5:9]

    compiled = torch.compile(step, backend="aot_eager")
    for _ in range(2):
        assert all(map(torch.equal, *map(compiled, pair)))
        for each in pair:
            each[0].up.weight.neg_()


def test_other_back_end_sees_a_weight_that_was_given_new_data(pair, x):
    """It finds each weight by a handle, which the tensor remembers."""
    compiled = [torch.compile(model, backend="aot_eager") for model in pair]
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(*(run(x) for run in compiled))
            for model in pair:
                model[1].down.data = model[1].down * 2


@torch.inference_mode()
def test_changing_shapes_under_inference_mode(pair, x):
    compiled = [torch.compile(each, backend="aot_eager", dynamic=True) for each in pair]
    for rows in (8, 5, 3):
        assert torch.equal(*(each(x[:rows].clone()) for each in compiled))
    assert counters["stats"]["unique_graphs"] == 2


@torch.no_grad()
def test_weight_given_as_an_argument_is_not_checked_for_alignment(pair, x, monkeypatch):
    """On a GPU, that check takes the pointer of each input that is not static."""
    graphs, finish = [], CompiledFxGraph.post_compile
    monkeypatch.setattr(
        CompiledFxGraph, "post_compile", lambda *args: graphs.append(args[0]) or finish(*args)
    )
    product = torch.compile(lambda x, weight: x @ weight)
    assert torch.equal(*(product(x, each[0].down.detach()) for each in pair))
    assert [list(graph.fx_kwargs["static_input_idxs"]) for graph in graphs] == [[], [1]]


@torch.no_grad()
def test_cpp_wrapper_gets_copies_and_says_so(pair, x, caplog):
    product = torch.compile(lambda x, weight: x @ weight, options={"cpp_wrapper": True})
    assert torch.equal(product(x, pair[1][0].down), x @ pair[0][0].down)
    assert "with cpp_wrapper" in caplog.text


@torch.no_grad()
def test_freezing_is_warned_of(pair, x, caplog):
    product = torch.compile(lambda x, weight: x @ weight, options={"freezing": True})
    assert torch.equal(product(x, pair[1][0].down), x @ pair[0][0].down)
    assert "with freezing" in caplog.text


# Earlier, its branches could read no tensor of a subclass.
HAS_COND = torch.__version__ >= "2.13"


class Unusual(nn.Module):
    """Weights that share a storage, a buffer, a convolution, branches, and no kernel for sort."""

    def __init__(self):
        super().__init__()
        self.conv, self.left, self.right = (
            nn.Conv1d(128, 128, 3),
            *(nn.Linear(128, 128) for _ in "lr"),
        )
        self.register_buffer("table", torch.randn(128, 128))
        shared = torch.randn(129 * 128 + 1)
        self.first = nn.Parameter(shared[: 128 * 128].view(128, 128))
        self.second = nn.Parameter(shared[129:].view(128, 128))

    def forward(self, x):
        y = torch.cond(x.sum() > 0, self.left, self.right, (x,)) if HAS_COND else self.left(x)
        y = y @ self.first @ self.second.T
        return self.conv(y.T).T + self.table.view(torch.int32)[3].sin() + self.first.sort()[0][0]


@torch.no_grad()
def test_unusual_uses_with_changing_shapes_get_the_plain_kernels(card):
    pair = plain_and_offloaded(Unusual(), card, "2MiB")
    inputs = [torch.rand(9, 128, device=card.device), -torch.rand(5, 128, device=card.device)]
    (expected, kernels), (results, ours) = (
        with_code(lambda each=each: list(map(torch.compile(each, dynamic=True), inputs)))
        for each in pair
    )
    assert all(map(torch.equal, results, expected))
    assert ours == kernels
    assert aimdo.stats(pair[1]).uploaded_bytes > 0
    aimdo.restore(pair[1])


@pytest.mark.graph_trees
@torch.no_grad()
def test_mode_that_captures_graphs_is_right_on_every_call(pair, x, caplog):
    plain, model = (torch.compile(each, mode="reduce-overhead") for each in pair)
    for step in range(5):
        expected = plain(x * step).clone()
        assert torch.equal(model(x * step), expected)
    assert "without their CUDA graph" not in caplog.text
