"""Each operation against comfy-kitchen's eager back end, on a GPU or in Triton's interpreter."""

import math
import os

import pytest
import torch

import aimdo
import aimdo_kernels as kernels
from aimdo_kernels._check import checking
from aimdo_kernels._check.checking import difference, reference_for
from aimdo_kernels._ops import gemm
from aimdo_kernels._runtime import targets

from .calls import FLOATS, FP8, Draws, draw_call

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("in_bounds")]
pytestmark += [pytest.mark.filterwarnings("ignore:invalid value")]  # gguf, on random scales

NAMES = [name for name in kernels.__all__ if name != "install"]
SEEDS = int(os.getenv("KERNEL_SEEDS", "8"))


def tensors_in(result):
    return result if isinstance(result, tuple) else (result,)


def allowed(name, arguments, expected):
    """Far less than the stated tolerance, where the dtypes allow that."""
    if name.startswith("quantize") or not checking.tolerance_of(name, arguments):
        return 0
    if name == "int8_linear" and (arguments["convrot"] or arguments["input_act"]):
        return checking.ROUGH_TOLERANCE
    tensors = [
        each for each in (*arguments.values(), *tensors_in(expected)) if torch.is_tensor(each)
    ]
    coarsest = max(torch.finfo(each.dtype).eps for each in tensors if each.dtype in FLOATS)
    return min(max(4 * coarsest, 2e-4 if name == "scaled_mm_v2" else 1e-5), checking.TOLERANCE)


@pytest.mark.parametrize("name", NAMES)
def test_seeded_calls_agree_with_the_reference(name, device):
    is_varied = name in ("int8_linear", "dequantize_gguf")
    for seed in range(SEEDS * (4 if is_varied else 1)):
        ours, theirs = (draw_call(name, seed, device) for _ in range(2))
        result, expected = getattr(kernels, name)(**ours), reference_for(name)(**theirs)
        assert difference(name, result, expected) <= allowed(name, ours, expected), seed
        written = list(map(id, tensors_in(result)))
        if name.endswith("_"):
            assert set(written) <= set(map(id, ours.values()))
        for key, before in draw_call(name, seed, device).items():
            if torch.is_tensor(before) and id(ours[key]) not in written:
                assert difference("", ours[key], before) == 0


def every(dtype, device):
    """Each value of a 16-bit dtype; for float32, each of bfloat16's with its two neighbours."""
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32, device=device)
    if dtype == torch.float32:
        return torch.cat([(bits << 16) + step for step in (-1, 0, 1)]).view(dtype)
    return bits.to(torch.int16).view(dtype)


def assert_same_codes(ours, theirs):
    """Which tells the two zeros apart."""
    is_nan = theirs.float().isnan()
    assert torch.equal(ours.float().isnan(), is_nan)
    assert torch.equal(ours.view(torch.uint8)[~is_nan], theirs.view(torch.uint8)[~is_nan])


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_value_is_rounded_to_fp8_as_the_reference_does(dtype, fp8, device):
    x = every(dtype, device)
    for scale in (1.0, 0.37):
        arguments = (x, torch.tensor(scale, device=device), fp8)
        expected = reference_for("quantize_per_tensor_fp8")(*arguments)
        assert_same_codes(kernels.quantize_per_tensor_fp8(*arguments), expected)


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("chance", [0, 1, 128, 255])
def test_every_value_is_rounded_stochastically_as_the_reference_does(chance, fp8, device):
    x = every(torch.float16, device)
    arguments = (x, torch.full_like(x, chance, dtype=torch.uint8), fp8)
    expected = reference_for("stochastic_rounding_fp8")(*arguments)
    assert_same_codes(kernels.stochastic_rounding_fp8(*arguments), expected)


def test_every_bfloat16_quotient_gives_the_references_code(device):
    x = every(torch.bfloat16, device)
    x = x[(x >= 1) & (x < 256)]
    divisors = x[:128].float()
    rows = torch.cat(
        [x.expand(128, -1).minimum(divisors[:, None] * 127), divisors[:, None] * 127], 1
    )
    arguments = (rows.bfloat16(),)
    expected = reference_for("quantize_int8_rowwise")(*arguments)
    assert len(expected[1].bfloat16().unique()) > 120
    assert difference("", kernels.quantize_int8_rowwise(*arguments), expected) == 0
    for scale in (1e-40, 2e-39, 1e-31, 3e38, math.inf):
        arguments = (every(torch.bfloat16, device), scale)
        expected = reference_for("quantize_int8_tensorwise")(*arguments)
        assert difference("", kernels.quantize_int8_tensorwise(*arguments), expected) == 0


def test_row_with_nan_or_infinity_spoils_its_own_results_alone(device):
    new = Draws(0, device)
    x, weight = torch.randn(3, 64, device=device), new.codes(8, 64)
    x[0, 5], x[1, 7] = math.nan, math.inf
    result = kernels.int8_linear(x, weight, new.scales())
    assert result.isfinite().sum(1).tolist() == [0, 0, 8]


@pytest.mark.parametrize("act", [None, "rms_norm", "swiglu"])
def test_row_that_is_too_long_to_keep_is_rotated_and_multiplied(act, device):
    new, k = Draws(0, device), 16384 + 512
    arguments = {"x": new.floats(2, k * (2 if act == "swiglu" else 1)), "weight": new.codes(5, k)}
    arguments |= {"weight_scale": new.scales(), "convrot": True, "input_act": act}
    arguments |= {"input_act_weight": new.floats(k)}
    expected = reference_for("int8_linear")(**arguments)
    assert difference("", kernels.int8_linear(**arguments), expected) <= checking.TOLERANCE


def test_plain_int8_product_is_exact_over_many_tiles(device):
    new = Draws(1, device)
    x, weight, scales, bias = (
        new.floats(150, 70),
        new.codes(300, 70),
        new.scales(300),
        new.floats(300),
    )
    expected = reference_for("int8_linear")(x, weight, scales, bias)
    assert torch.equal(kernels.int8_linear(x, weight, scales, bias), expected)


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx1030", "gfx1100", "gfx1201"])
def test_each_familys_tiles_give_the_product(target, device, monkeypatch):
    if device.type == "cpu":  # a GPU has only its own
        monkeypatch.setattr(targets, "target_of", lambda device: targets.Target(target))
    new = Draws(2, device)
    for rows in (5, 1100):
        a, b = new.floats(rows, 40, dtype=FP8[0]), new.floats(40, 140, dtype=FP8[0])
        arguments = (a, b, new.scales(), new.scales(), None, torch.float32)
        expected = reference_for("scaled_mm_v2")(*arguments)
        assert difference("", kernels.scaled_mm_v2(*arguments), expected) < 2e-4


@pytest.mark.parametrize("rows", [3, 40])
def test_4_bit_weight_with_8_bit_activations_is_the_int8_product(rows, device, monkeypatch):
    monkeypatch.setattr(gemm, "MANY_ROWS", 40)
    new = Draws(3, device)
    x, packed, scales = new.whole(rows, 256), new.codes(20, 128), new.scales(20)
    weight = torch.stack([packed << 4 >> 4, packed >> 4], -1).flatten(1)
    expected = reference_for("int8_linear")(x, weight, scales, None, x.dtype, True)
    assert torch.equal(
        kernels.convrot_w4a4_linear(x, packed, scales, linear_dtype="int8"), expected
    )


def test_rope_rotates_the_parts_of_a_fused_projection_in_place(device):
    qkv, freqs = (
        torch.randn(1, 4, 3, 2, 8, device=device),
        torch.randn(1, 4, 1, 4, 2, 2, device=device),
    )
    q, k, v = qkv.unbind(2)
    expected = (*kernels.apply_rope(q, k, freqs), v.clone())
    kernels.apply_rope_(q, k, freqs)
    assert all(map(torch.equal, (q, k, v), expected))
    for other in (q, q.flip(0)[:, :1].expand_as(q), qkv.flatten(2)[..., 4:20].unflatten(2, (2, 8))):
        with pytest.raises(aimdo.UsageError, match="overlap"):
            kernels.apply_rope_(q, other, freqs)


def huge_calls(device):
    """Each has over 2**31 elements, of which only the last row is filled."""
    new, rows, width = Draws(4, device), (1 << 19) + 1, 4096

    def huge(last):
        tensor = torch.empty(rows, len(last), dtype=last.dtype, device=device)
        tensor[-1] = last
        return tensor

    x, scale, row = (
        huge(new.floats(width, dtype=torch.bfloat16)),
        new.scales(),
        new.floats(width).bfloat16(),
    )
    yield kernels.quantize_per_tensor_fp8, x, lambda x: (x, scale)
    yield kernels.quantize_int8_rowwise, x, lambda x: (x,)
    yield kernels.adaln, x, lambda x: (x, row, row)
    angles = new.floats(1, 1, 1, 512, 2, 2)
    yield kernels.apply_rope1, x, lambda x: (x.view(-1, 1, 4, 1024), angles)
    codes = huge(new.codes(width))
    yield kernels.dequantize_int8_simple_dtype, codes, lambda q: (q, scale, 2)
    yield kernels.int8_linear, codes, lambda weight: (row[None], weight, scale)
    blocks = huge(new.codes(width // 32 * 34, dtype=torch.uint8) & 0xAF)
    yield kernels.dequantize_gguf, blocks, lambda data: (data, "Q8_0")


def test_addresses_go_past_two_to_the_31(device, monkeypatch):
    if device.type == "cpu":  # the interpreter has time only for the last programs
        from triton.runtime import interpreter

        stock_call = interpreter.GridExecutor.__call__

        def call_last(executor, *args, **kwargs):
            skipped = max(0, executor.grid[0] - 4)
            executor.grid = (executor.grid[0] - skipped,)

            def place(builder, x, y, z):
                builder.grid_idx = (skipped + x, y, z)

            monkeypatch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", place)
            return stock_call(executor, *args, **kwargs)

        monkeypatch.setattr(interpreter.GridExecutor, "__call__", call_last)
    for function, tensor, arguments in huge_calls(device):
        expected = tensors_in(function(*arguments(tensor[-1:])))[0].flatten()
        result = tensors_in(function(*arguments(tensor)))[0].flatten()[-len(expected) :]
        assert difference("", result, expected) == 0, function.__name__


BAD_CALLS = {
    "must be one of": lambda x: kernels.quantize_int8_rowwise(x.double()),
    "not empty": lambda x: kernels.quantize_int8_rowwise(x[:0]),
    "on one GPU": lambda x: kernels.quantize_int8_rowwise(x.to("meta")),
    "must be a tensor": lambda x: kernels.quantize_int8_rowwise(x.tolist()),
    "no_grad": lambda x: kernels.adaln(x.requires_grad_(), x, x),
    "power of 4": lambda x: kernels.quantize_int8_convrot_weight(x, 32),
    "must divide": lambda x: kernels.quantize_int8_convrot_weight(x, 256),
    "Hadamard": lambda x: kernels.quantize_and_rotate_rowwise(x, x[:, :4], 4),
    "inner sizes": lambda x: kernels.int8_linear(x, x.char().t(), x[0, 0]),
    "each output": lambda x: kernels.int8_linear(x, x.char(), x[0, 0], x[0]),
    "whole blocks": lambda x: kernels.dequantize_gguf(x.byte(), "Q4_K"),
    "split it": lambda x: kernels.quantize_int8_rowwise(x[:1].expand(1 << 23, -1)),
}


@pytest.mark.parametrize("cause", BAD_CALLS)
def test_call_that_no_kernel_takes_names_its_cause(cause, device):
    with pytest.raises(aimdo.UsageError, match=cause):
        BAD_CALLS[cause](torch.ones(4, 64, device=device))


def test_offloaded_weights_stream_through_the_kernels(card):
    new, model = Draws(5, card.device), torch.nn.ParameterList()
    weights = [new.codes(256, 4096).contiguous() for _ in range(6)]
    model.extend(torch.nn.Parameter(each.to("cpu", copy=True), False) for each in weights)
    aimdo.configure(vram_limit="4MiB")
    aimdo.offload(model)
    x, scale = new.floats(1, 4096), new.scales()
    for plain, offloaded in zip(weights, model, strict=True):
        assert torch.equal(
            *(kernels.int8_linear(x, each[:8], scale) for each in (plain, offloaded))
        )
    figures = aimdo.stats(model)
    assert figures.uploaded_bytes >= figures.weight_bytes > figures.resident_bytes
