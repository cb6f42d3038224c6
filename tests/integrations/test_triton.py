"""Triton kernels that are handed weights."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import aimdo
from aimdo_core.integrations.triton import _run, only_read_in
from aimdo_core.memory.watch import Watch
from support import triton_layer as kernels
from support.models import MIB, input_for, plain_and_offloaded, stack


@pytest.mark.parametrize(
    ("kernel", "only_read"),
    [
        (kernels.multiply, [True, True, False]),
        (kernels.negate, [False]),
        (kernels.product, [True, True, False]),
        (kernels.taking_turns, [False, False, True]),
        (kernels.branching, [False, False, True]),
        (kernels.by_number, [False, True, False]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_code_shows_which_pointers_are_only_read(kernel, only_read):
    kinds = {"block": "constexpr", "steps": "i32", "flag": "i32"}
    signature = {name: kinds.get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(
        kernel, signature, {"block": 32} if "block" in signature else {}
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    assert only_read_in(compiled.asm["ttir"]) == only_read


@pytest.mark.gpu
@torch.no_grad()
def test_kernel_that_only_reads_is_not_watched(card, monkeypatch):
    plain, model = plain_and_offloaded(
        torch.nn.Sequential(*(kernels.Scaled(MIB // 4) for _ in range(12))), card
    )
    monkeypatch.setattr(Watch, "__init__", lambda *_: pytest.fail("it is watched"))
    x = torch.randn(MIB // 4, device=card.device)
    assert torch.equal(model(x), plain(x))


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [None, "6MiB"])
@torch.no_grad()
def test_optimisers_writes_are_kept(weight_form, card, limit):
    plain, model = plain_and_offloaded(stack(), card, limit)
    x = input_for(plain, card)
    for _ in range(3):
        assert torch.equal(model(x), plain(x))
        for layer in (*plain, *model):
            kernels.negate[(256,)](layer.weight, 1024)
    assert torch.equal(aimdo.restore(model)[-1].weight, plain[-1].weight.cpu())


@pytest.mark.gpu
@torch.no_grad()
def test_version_that_writes_is_told_from_one_that_does_not(card):
    plain, model = plain_and_offloaded(stack(), card, "6MiB")
    x = input_for(plain, card)
    for flag in (1, 1, 2, 1, 3, 2):
        for layer in (*plain, *model):
            kernels.negate_if[(256,)](layer.weight, flag, block=1024)
        assert torch.equal(model(x), plain(x))


def test_triton_is_asked_once_for_each_version_of_a_kernel(card):
    weight, asked = aimdo.offload(stack(1))[0].weight, []

    def run(_kernel, _weight, flag, *, grid, warmup):
        asked.extend([flag] * warmup)

    for flag in (1, 1, 2, True, 2, tl.float32, tl.float32):
        _run(run, kernels.negate_if, weight, flag, grid=lambda _: (1,), warmup=False)
    assert list(map(str, asked)) == ["1", "2", "True", "fp32", "fp32"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@torch.no_grad()
def test_graph_may_not_write(card):
    weight = aimdo.offload(stack(1))[0].weight
    kernels.negate[(256,)](weight, 1024)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(aimdo.CaptureError, match="write"):
        kernels.negate[(256,)](weight, 1024)
