"""The code that Triton generates for each GPU, which needs none of them to be here."""

import json

import pytest

from support.models import run_python

pytestmark = [pytest.mark.tooling, pytest.mark.slow, pytest.mark.timeout(600)]

RDNA2 = [f"gfx{number}" for number in range(1030, 1037)]
RDNA3 = [f"gfx{number}" for number in (*range(1100, 1104), *range(1150, 1154))]
RDNA4 = ["gfx1200", "gfx1201"]
NVIDIA = ["sm_86", "sm_89", "sm_90", "sm_120"]
# The most that the hardware gives one program.
SHARED_KIB = dict.fromkeys(RDNA2 + RDNA3 + RDNA4, 64) | dict.fromkeys(NVIDIA, 99) | {"sm_90": 227}
PRODUCTS = ("int8_linear", "scaled_mm_v2", "convrot_w4a4_linear", "gemv_awq_w4a16")
EXACT_KERNELS = {"from_blocks", "dequantise", "to_fp8", "from_fp8", "to_int8"}


@pytest.fixture(scope="module")
def compile_for(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))

    def compile_for(targets, sizes, *names):
        arguments = ("-m", "quantised_kernels.compiling", ",".join(targets), sizes, *names)
        result = run_python(*arguments, TRITON_CACHE_DIR=cache, TRITON_INTERPRET=None)
        assert result.returncode == 0, result.stderr[-3000:]
        kernels = [json.loads(line) for line in result.stdout.splitlines()]
        assert {each["target"] for each in kernels} == set(targets)
        assert [
            each for each in kernels if each["spilled_bytes"] or each["overruns_an_operand"]
        ] == []
        for each in kernels:
            assert each["shared_bytes"] <= SHARED_KIB[each["target"]] << 10, each
        return kernels

    return compile_for


def instruction_for(target, case, size):
    """A part of the name of the one that must do its multiplying."""
    kind = {"scaled_mm_v2": "fp8", "gemv_awq_w4a16": "bf16"}.get(case, "int8")
    if target in RDNA2:  # which has no dot product for bfloat16
        return {"int8": "v_dot4c_i32_i8", "fp8": "v_dot2c_f32_f16", "bf16": None}[kind]
    if target in NVIDIA:
        # Hopper multiplies fp8 only 64 rows at a time.
        widens = target == "sm_86" or (target, size) == ("sm_90", "llama-decode")
        return {"int8": "s8.s8", "fp8": "f16" if widens else "e4m3", "bf16": "bf16"}[kind]
    fp8 = "f32_16x16x16_fp8_fp8" if target in RDNA4 else "f32_16x16x16_f16"
    return "v_wmma_" + {"int8": "i32_16x16x16_iu8", "fp8": fp8, "bf16": "f32_16x16x16_bf16"}[kind]


def check_products(kernels):
    products = [each for each in kernels if each["kernel"] == "gemm"]
    assert {each["case"].split()[0] for each in products} == set(PRODUCTS)
    for each in products:
        wanted = instruction_for(each["target"], each["case"], each["size"])
        assert [wanted in name for name in each["matrix_code"]] == [True] * bool(wanted), each
        assert each["target"] not in RDNA2 or "wmma" not in str(each["matrix_code"])


@pytest.mark.parametrize("targets", [RDNA2, RDNA3 + RDNA4, NVIDIA], ids=["rdna2", "wmma", "nvidia"])
def test_every_product_uses_each_targets_matrix_instructions(compile_for, targets):
    check_products(compile_for(targets, "flux", *PRODUCTS))


def test_products_of_one_row_do_too(compile_for):
    targets = ["gfx1030", "gfx1100", "gfx1201", "sm_86", "sm_90"]
    check_products(compile_for(targets, "llama-decode", *PRODUCTS))


def test_every_operation_compiles_for_each_family(compile_for):
    kernels = compile_for(["gfx1030", "gfx1100", "gfx1201", "sm_90"], "flux")
    exact = [each for each in kernels if each["kernel"] in EXACT_KERNELS]
    exact += [each for each in kernels if each["case"].startswith("quantize")]
    assert {each["kernel"] for each in exact} > EXACT_KERNELS
    assert [each for each in exact if each["fuses_or_approximates"]] == []


def test_odd_calls_compile(compile_for):
    """Triton makes constants of sizes and strides that are 1, and the interpreter does not."""
    assert len(compile_for(["sm_89"], "0,3")) > 80
