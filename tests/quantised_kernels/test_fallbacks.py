"""A call whose kernel does not compile is served by the next back end, on every route."""

import pickle
import sys
import types

import comfy_kitchen as kitchen
import gguf
import pytest
import torch
import triton
import triton.language as tl
from comfy_kitchen.tensor import QuantizedTensor

import aimdo
import aimdo_kernels as kernels
from aimdo_core.base import errors
from aimdo_kernels._check import cases, checking
from aimdo_kernels._check.checking import difference, reference_for
from aimdo_kernels._ops import gemm, rope
from aimdo_kernels._runtime import launch_cache, withdrawing

from .calls import Draws, draw_call

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:invalid value")]

NAMES = [name for name in kernels.__all__ if name != "install"]
REGISTERED = [name for name in NAMES if name not in ("scaled_mm_v2", "dequantize_gguf")]
WARNING = "so the next back end serves the calls that need it"


@triton.jit
def refused_by_triton(x):
    tl.arange(0, 3)


@triton.jit
def refused_by_the_assembler(x):
    tl.inline_asm_elementwise("no.such.instruction $0;", "=r", [], tl.int32, False, 1)


BY_TRITON, BY_THE_ASSEMBLER = refused_by_triton[1,], refused_by_the_assembler[1,]


class Launches:
    """Those for which `fails` holds go to `instead`. It is given their name and arguments."""

    def __init__(self):
        self.fails, self.instead = lambda name, x, *rest: True, BY_TRITON
        self.failed, self.started = [], []

    def through(self, stock, kernel, grid):
        def launch(*arguments, **options):
            if self.fails(name := kernel.fn.__name__, *arguments):
                self.failed.append(name)
                return self.instead(arguments[0])
            self.started.append(name)
            return stock(kernel, grid)(*arguments, **options)

        return launch


@pytest.fixture
def launches(monkeypatch):
    """The back end ranks above eager, and its kernels fail until the test says which do."""
    priority, launches = kitchen.registry.selection_state()[0], Launches()
    assert kernels.install()
    kitchen.enable_backend("aimdo")
    kitchen.set_backend_priority(["aimdo", "eager"])
    stock = type(rope.rope).__getitem__
    monkeypatch.setattr(type(rope.rope), "__getitem__", lambda *a: launches.through(stock, *a))
    monkeypatch.setattr(launch_cache.CachedLaunch, "matches", lambda *_: False)
    monkeypatch.setattr(withdrawing, "withdrawn", {})
    monkeypatch.setattr(withdrawing, "_warnings", {})
    monkeypatch.setattr(errors, "_said", {})
    yield launches
    withdrawing.withdrawn.clear()
    kitchen.set_backend_priority(priority)
    kitchen.disable_backend("aimdo")


def through_the_registry(name):
    return lambda **call: kitchen.registry.get_implementation(name, kwargs=call)(**call)


@pytest.mark.parametrize(
    ("name", "route"), [(n, "direct") for n in NAMES] + [(n, "registry") for n in REGISTERED]
)
def test_that_call_and_the_next_are_served_with_one_attempt_and_one_warning(
    launches, device, caplog, name, route
):
    function = getattr(kernels, name) if route == "direct" else through_the_registry(name)
    expected = reference_for(name)(**draw_call(name, 0, device))
    for _ in range(2):
        arguments = draw_call(name, 0, device)
        result = function(**arguments)
        assert difference(name, result, expected) == 0
        if name.endswith("_"):
            written = result if isinstance(result, tuple) else [result]
            assert set(map(id, written)) <= set(map(id, arguments.values()))
    (kernel,) = launches.failed
    assert [f"the kernel {kernel} " in m and WARNING in m for m in caplog.messages] == [True]
    assert "power of 2" in caplog.text
    if name in REGISTERED:
        assert kitchen.registry.get_capable_backend(name, arguments) == "eager"


@pytest.mark.parametrize("layout", ["TensorWiseINT8Layout", "TensorCoreConvRotW4A4Layout"])
def test_layer_whose_second_kernel_fails_gives_eagers_result(launches, device, layout):
    """comfy-kitchen passes these calls' tensors by position."""
    x, weight = (Draws(0, device).whole(32, 256).contiguous().bfloat16() for _ in range(2))
    with kitchen.use_backend("eager"):
        weight = QuantizedTensor.from_float(weight, layout)
        expected = torch.nn.functional.linear(x, weight)
    launches.fails = lambda name, *_: name == "gemm"
    for _ in range(2):
        assert torch.equal(torch.nn.functional.linear(x, weight), expected)
    assert (launches.started, launches.failed) == (["quantise"], ["gemm"])


def test_fp8_product_goes_back_to_comfy_kitchens_own(launches, device, caplog):
    with kitchen.use_backend("eager"):
        x = QuantizedTensor.from_float(torch.randn(16, 32, device=device), "TensorCoreFP8Layout")
        expected = torch.nn.functional.linear(x, x)
    launches.fails = lambda name, *_: name == "gemm"
    with kitchen.use_backend("aimdo"):
        for _ in range(2):
            assert difference("", torch.nn.functional.linear(x, x), expected) < 1e-6
    assert (launches.failed, caplog.text.count(WARNING)) == (["gemm"], 1)
    assert not [m for m in caplog.messages if "cannot compile" in m and WARNING not in m]


def rope_call(device):
    new = Draws(0, device)
    q, k = new.floats(1, 2, 3, 8, dtype=torch.float32), new.floats(1, 2, 3, 8, dtype=torch.float16)
    return q, k, new.floats(1, 1, 3, 4, 2, 2, dtype=torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
def test_q_is_rotated_once_when_only_ks_kernel_fails(launches, device, caplog, compiled):
    def rotate(q, k, freqs):
        kitchen.apply_rope_(q, k, freqs)
        return q + 1, k + 1

    with kitchen.use_backend("eager"):
        expected = rotate(*rope_call(device))
    launches.fails = lambda name, x, *_: x.dtype == torch.float16
    function = torch.compile(rotate, backend="aot_eager", fullgraph=True) if compiled else rotate
    for _ in range(2):
        assert difference("", function(*rope_call(device)), expected) == 0
    assert (launches.failed, caplog.text.count(WARNING)) == (["rope"], 1)


def test_launch_that_fails_once_q_has_turned_is_an_error(launches, device):
    launches.fails = lambda *_: len(launches.started) == 2
    with pytest.raises(aimdo.DriverError, match="q was rotated in place"):
        kitchen.apply_rope_(*rope_call(device))


def test_direct_call_in_compiled_code_is_served(launches, device):
    x = torch.randn(3, 16, device=device)
    function = torch.compile(lambda x: kernels.quantize_int8_rowwise(x * 2), backend="aot_eager")
    assert difference("", function(x), reference_for("quantize_int8_rowwise")(x * 2)) == 0
    assert launches.failed == ["quantise"]


def test_other_dtypes_and_options_stay_and_other_sizes_and_seeds_go(launches, device, caplog):
    launches.fails = lambda name, x, *_: x.dtype == torch.bfloat16
    for rows, seed in ((2, 7), (3, 8)):
        for dtype in (torch.bfloat16, torch.float16):
            kitchen.quantize_int8_rowwise(torch.ones(rows, 64, device=device, dtype=dtype), seed)
    assert (len(launches.failed), len(launches.started)) == (1, 2)

    launches.fails = lambda *_: True
    call = next(cases.cases_of("int8_linear", cases.Size(32, 256, 8), device)).arguments
    kitchen.int8_linear(**call, convrot=True)
    launches.fails = lambda *_: False
    kitchen.int8_linear(**call, convrot=False)
    assert launches.started[2:] == ["quantise", "gemm"]
    assert caplog.text.count(WARNING) == 1


def test_gguf_layers_go_back_to_their_own_code(launches, device, caplog, monkeypatch):
    from diffusers.quantizers.gguf import utils

    data, kind = Draws(0, device).codes(5, 34, dtype=torch.uint8), gguf.GGMLQuantizationType.Q8_0
    layer = utils.GGUFLinear(32, 5, False, torch.float32, device).requires_grad_(False)
    layer.weight = utils.GGUFParameter(data.contiguous() & 0xAF, quant_type=kind)
    x = torch.randn(3, 32, device=device)
    for _ in range(2):
        assert torch.equal(layer(x), utils.GGUFLinear.forward_native.__wrapped__(layer, x))

    add_on = types.ModuleType("ops")
    add_on.GGMLLayer, add_on.dequantize_tensor = object, lambda *_: "its own"
    monkeypatch.setitem(sys.modules, "/another/folder.ops", add_on)
    assert kernels.install()
    data.tensor_type = kind
    assert add_on.dequantize_tensor(data) == "its own"
    assert (launches.failed, caplog.text.count(WARNING)) == (["from_blocks"] * 2, 1)


def test_offloaded_weight_is_served_and_left_unleased(launches, card):
    holder = torch.nn.Linear(256, 64, bias=False).requires_grad_(False)
    expected = reference_for("quantize_int8_rowwise")(holder.weight.to(card.device))
    aimdo.offload(holder)
    assert difference("", kernels.quantize_int8_rowwise(holder.weight), expected) == 0
    assert launches.failed == ["quantise"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, KeyboardInterrupt])
def test_lack_of_memory_and_ctrl_c_withdraw_nothing(launches, device, caplog, error):
    def fail(x):
        raise error

    launches.instead, x = fail, torch.ones(2, 16, device=device)
    with pytest.raises(error):
        kitchen.quantize_int8_rowwise(x)
    launches.fails = lambda *_: False
    kitchen.quantize_int8_rowwise(x)
    assert (launches.started, caplog.messages) == (["quantise"], [])


def test_bad_arguments_never_reach_the_compiler(launches, device):
    with pytest.raises(aimdo.UsageError, match="power of 4"):
        kernels.quantize_int8_convrot_weight(torch.ones(2, 16, device=device), 16.0)
    q, _, freqs = rope_call(device)
    with pytest.raises(aimdo.UsageError, match="epsilon must be a number"):
        kernels.rms_rope1(q, freqs, torch.ones(8), None)
    assert not launches.failed


def test_with_no_other_back_end_the_error_says_what_to_install(launches, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    for _ in range(2):
        with pytest.raises(aimdo.BackendError, match=r"kernel quantise .* install comfy_kitchen"):
            kernels.quantize_int8_rowwise(torch.ones(2, 16, device=device))


def test_check_fails_and_does_not_compare_the_reference_with_itself(launches, device):
    outcomes = list(checking.check_all(("adaln", "adaln"), device))
    assert [(each.ok, "power of 2" in each.detail) for each in outcomes] == [(False, True)] * 2


def test_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps(kernels.adaln)) is kernels.adaln


@pytest.mark.gpu
def test_kernel_that_the_assembler_refuses(launches, device, caplog):
    launches.instead, x = BY_THE_ASSEMBLER, torch.randn(3, 64, device=device)
    expected = reference_for("quantize_int8_rowwise")(x)
    assert difference("", kitchen.quantize_int8_rowwise(x), expected) == 0
    assert (launches.failed, caplog.text.count(WARNING)) == (["quantise"], 1)


@pytest.mark.gpu
def test_product_that_needs_more_shared_memory_than_the_card_has(
    launches, device, caplog, monkeypatch
):
    monkeypatch.setattr(gemm, "tile_for", lambda *_: gemm.Tile(128, 128, 256, 8, 8))
    launches.fails = lambda *_: False
    call = next(cases.cases_of("int8_linear", cases.Size(128, 4096, 128), device)).arguments
    for _ in range(2):
        assert torch.equal(kitchen.int8_linear(**call), reference_for("int8_linear")(**call))
    assert (launches.started, caplog.text.count(WARNING)) == (["quantise", "gemm"], 1)
    assert "OutOfResources" in caplog.text
