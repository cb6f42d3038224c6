"""The matrix products, whose tiles and instructions differ for each generation."""

import pytest

from aimdo_kernels._check.cases import SIZES, Size
from aimdo_kernels._ops import gemm
from quantised_kernels import test_operations as on_any_device

from .operations import CPU, PRODUCTS, check_odd_call, check_usual_calls
from .settings import SEEDS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [SIZES["small"], Size(1, 256, 16)], ids=["prefill", "decode"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_usual_calls_agree_with_the_reference(gpu, name, size):
    check_usual_calls(gpu, name, size)


@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.parametrize("name", PRODUCTS)
def test_odd_call_agrees_with_the_reference(gpu, name, seed):
    check_odd_call(gpu, name, seed)


def test_4_bit_weight_is_unpacked_once_for_many_rows(gpu, monkeypatch):
    on_any_device.test_4_bit_weight_with_8_bit_activations_is_the_int8_product(40, CPU, monkeypatch)
    assert {gemm.unpack, gemm.gemm} <= gpu.executed
