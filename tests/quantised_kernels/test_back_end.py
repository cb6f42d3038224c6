"""The kernels as comfy-kitchen, diffusers and ComfyUI-GGUF reach them."""

import importlib.util
import json
import os
import sys
import types
from unittest.mock import Mock

import comfy_kitchen as kitchen
import gguf
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

import aimdo
import aimdo_kernels as kernels
from aimdo_kernels import _ops, _support
from aimdo_kernels._check import checking
from aimdo_kernels._integrations import kitchen as integration
from aimdo_kernels._ops.gguf import BLOCKS
from aimdo_kernels._runtime import calls, launch_cache, targets
from support.models import run_python

from .calls import FLOATS, Draws, draw_call

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("in_bounds")]


@pytest.fixture
def launches(monkeypatch):
    """The back end is installed, and the only one but for eager. Lists each launch."""
    priority, seen = kitchen.registry.selection_state()[0], []
    assert kernels.install()
    kitchen.enable_backend("aimdo")
    kitchen.set_backend_priority(["aimdo", "eager"])
    stock = calls.launching.launch
    monkeypatch.setattr(calls.launching, "launch", lambda *a, **k: (seen.append(1), stock(*a, **k)))
    monkeypatch.setattr(launch_cache.CachedLaunch, "matches", lambda *_: False)
    yield seen
    kitchen.set_backend_priority(priority)
    kitchen.disable_backend("aimdo")


@pytest.mark.parametrize(("gpus", "rank"), [("sm_90", 0), ("sm_90 sm_89", 2), ("gfx1100", 2)])
def test_it_ranks_first_only_where_it_measured_faster(launches, gpus, rank):
    kitchen.set_backend_priority(order := ["hip", "triton", "eager"])
    integration.register(_support.support()._replace(targets=gpus.split()))
    assert kernels.install()
    assert kernels.install()
    assert kitchen.registry.selection_state()[0] == (*order[:rank], "aimdo", *order[rank:])


def test_ranked_first_it_leaves_fp8_conversions_to_a_peer(launches, device):
    names = ("quantize_per_tensor_fp8", "quantize_int8_rowwise")
    takes_all = {name: kitchen.constraints.FunctionConstraints() for name in names}
    kitchen.registry.register("peer", kitchen.backends.eager, takes_all)
    kitchen.set_backend_priority(["aimdo", "peer", "eager"])

    def chosen():
        return [kitchen.registry.get_capable_backend(n, draw_call(n, 0, device)) for n in names]

    assert chosen() == ["peer", "aimdo"]
    with kitchen.use_backend("aimdo"):
        assert chosen() == ["aimdo", "aimdo"]
    kitchen.disable_backend("peer")
    assert chosen() == ["aimdo", "aimdo"]


def test_every_operation_is_served_under_eagers_parameter_names(launches, device):
    names = kitchen.list_backends()["aimdo"]["capabilities"]
    assert set(kernels.__all__) - set(names) == {"install", "scaled_mm_v2", "dequantize_gguf"}
    for name in names:
        assert kitchen.registry.get_capable_backend(name, draw_call(name, 0, device)) == "aimdo"
    assert not launches


def test_what_it_declines_goes_to_eager(launches, device):
    q = Draws(0, device).codes(4, 8)
    by_column = torch.rand(8, device=device)
    assert torch.equal(kitchen.dequantize_int8_simple(q, by_column), q * by_column)
    assert not launches
    assert torch.equal(kitchen.dequantize_int8_simple(q, by_column[0]), q * by_column[0])
    assert len(launches) == 1
    later = {"q": q, "scale": by_column[0], "an_argument_of_a_later_version": 1}
    assert kitchen.registry.get_capable_backend("dequantize_int8_simple", later) == "eager"


LAYOUTS = {
    "TensorWiseINT8Layout": {"per_channel": True, "convrot": True},
    "TensorCoreConvRotW4A4Layout": {},
    "TensorCoreFP8Layout": {},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantised_linear_layer_runs_on_the_kernels(launches, device, layout):
    new = Draws(0, device)
    x, weight = (new.whole(16, 256).contiguous().bfloat16() for _ in range(2))

    def linear():
        quantised = QuantizedTensor.from_float(weight, layout, **LAYOUTS[layout])
        input = QuantizedTensor.from_float(x, layout) if "FP8" in layout else x
        return torch.nn.functional.linear(input, quantised)

    with kitchen.use_backend("eager"):
        expected = linear()
    assert not launches
    with kitchen.use_backend("aimdo"):
        assert checking.difference("", linear(), expected) <= checking.TOLERANCE
    assert len(launches) == 3


@pytest.mark.parametrize(("target", "is_ours"), [("gfx1030", 1), ("sm_86", 1), ("sm_89", 0)])
def test_fp8_product_is_ours_where_torch_has_none(launches, device, monkeypatch, target, is_ours):
    x = QuantizedTensor.from_float(torch.randn(16, 32, device=device), "TensorCoreFP8Layout")
    # Not the launches: where torch fails, comfy-kitchen dequantises, and that is ours too.
    monkeypatch.setitem(
        calls.plans, "scaled_mm_v2", plan := Mock(wraps=calls.plans["scaled_mm_v2"])
    )
    monkeypatch.setattr(targets, "target_of", lambda device: targets.Target(target))
    result = torch.nn.functional.linear(x, x)
    assert plan.call_count == is_ours
    assert checking.difference("", result, x.dequantize() @ x.dequantize().t()) < 1e-3


def blocks(kind, device):
    values, size = BLOCKS[kind]
    return Draws(kind, device).codes(5, 512 // values * size, dtype=torch.uint8).contiguous()


@pytest.mark.parametrize("kind", BLOCKS)
def test_diffusers_gguf_layer_keeps_its_bits_in_one_launch(launches, device, kind):
    from diffusers.quantizers.gguf import utils

    weight = utils.GGUFParameter(blocks(kind, device), quant_type=gguf.GGMLQuantizationType[kind])
    for dtype in FLOATS:
        expected = utils.dequantize_gguf_tensor(weight).to(dtype)
        assert checking.difference("", kernels.dequantize_gguf(weight, kind, dtype), expected) == 0
    layer = utils.GGUFLinear(512, 5, True, torch.bfloat16, device).requires_grad_(False)
    layer.weight = utils.GGUFParameter(weight.as_tensor() & 0xAF, quant_type=weight.quant_type)
    x = torch.randn(3, 512, device=device).bfloat16()
    launches.clear()
    assert torch.equal(layer(x), utils.GGUFLinear.forward_native.__wrapped__(layer, x))
    assert len(launches) == 1


def test_offloaded_gguf_layers_stream_through_the_kernel(launches, card):
    from diffusers.quantizers.gguf import utils

    model = torch.nn.Sequential(*(utils.GGUFLinear(512, 512, False, torch.float32) for _ in "ab"))
    for layer in model:
        data = gguf.quantize(layer.weight.detach().numpy(), gguf.GGMLQuantizationType.Q4_0)
        layer.weight = utils.GGUFParameter(
            torch.tensor(data), quant_type=gguf.GGMLQuantizationType.Q4_0
        )
    x = torch.randn(2, 512, device=card.device)
    expected = x
    for layer in model:
        expected = expected @ utils.dequantize_gguf_tensor(layer.weight).to(x).t()
    aimdo.offload(model)
    with torch.no_grad():
        assert all(torch.equal(model(x), expected) for _ in range(2))
    assert len(launches) == 4
    assert aimdo.stats(model).resident_bytes > 0
    assert torch.equal(model(x.requires_grad_()), expected)
    assert len(launches) == 4  # or the backward pass could not make its results again


@pytest.mark.comfyui
@pytest.mark.parametrize("kind", BLOCKS)
def test_add_ons_dequantiser_keeps_its_bits(launches, device, kind, monkeypatch):
    spec = importlib.util.spec_from_file_location(
        "a", f"{os.environ['COMFYUI_GGUF_TREE']}/dequant.py"
    )
    spec.loader.exec_module(add_on := importlib.util.module_from_spec(spec))
    ops = types.ModuleType("ops")
    ops.GGMLLayer, ops.dequantize_tensor = object, add_on.dequantize_tensor
    monkeypatch.setitem(sys.modules, "/any/folder.ops", ops)
    assert kernels.install()

    class Quantised(torch.Tensor):
        tensor_type = gguf.GGMLQuantizationType[kind]
        shape = tensor_shape = torch.Size([5, 512])
        data = plain = blocks(kind, device)

    tensor = Quantised.plain.as_subclass(Quantised)
    choices = [
        (None, None),
        (torch.bfloat16, None),
        (torch.bfloat16, "target"),
        (torch.float16, torch.float32),
    ]
    for dtypes in choices:
        ours, theirs = (each.dequantize_tensor(tensor, *dtypes) for each in (ops, add_on))
        assert checking.difference("", ours, theirs) == 0
    assert len(launches) == len(choices)


def test_support_is_what_every_gpu_can_run():
    gpus = [targets.Target(name) for name in ("gfx1030", "sm_120", "gfx1201")]
    everything = set(_ops.operations_on(gpus))
    assert everything == set(kernels.__all__) - {"install"}
    for older in ("gfx1010", "sm_75"):
        fewer = _ops.operations_on([*gpus, targets.Target(older)])
        assert everything - set(fewer) == set(checking.PRODUCTS)


def test_triton_that_cannot_compile_withdraws_with_the_reason(monkeypatch):
    def fail(gpus):
        raise RuntimeError("unsupported target")

    monkeypatch.setattr(_support, "probe", fail)
    support = _support.support.__wrapped__()
    assert support.operations == ()
    assert "unsupported target" in support.reason


def test_doctor_and_the_command_check_each_operation_and_notice_a_wrong_one():
    script = """if True:
        import sys, aimdo._cli, aimdo_kernels.__main__
        from aimdo_kernels._runtime import calls
        from aimdo_kernels._check import cases
        cases.SIZES["small"] = cases.Size(1, 256, 3)
        calls.plans["adaln"] = calls.plans["rms_adaln"]
        status = aimdo._cli.main(["doctor", "--json"])
        sys.argv[1:] = ["--sizes", "small", "--only", "adaln"]
        print("=", status, aimdo_kernels.__main__.main(), file=sys.stderr)
    """
    result = run_python("-c", script)
    assert result.stderr.endswith("= 1 1\n"), result.stderr
    report, end = json.JSONDecoder().raw_decode(result.stdout)
    checks = report["kernels"]["checks"]
    assert {check["name"].split()[0] for check in checks} == set(report["kernels"]["offered"])
    assert [check["name"] for check in checks if not check["ok"]] == ["adaln"]
    assert ["the kernel adaln fails" in problem for problem in report["problems"]] == [True]
    lines = {line.split()[0]: line for line in result.stdout[end:].splitlines() if line}
    assert "FAILED" in lines["adaln"]
    assert " eager " in lines["rms_adaln"]
