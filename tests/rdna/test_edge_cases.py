"""The tests of particular values and sizes that other devices get. They run only on request."""

import pytest

from quantised_kernels import test_operations as on_any_device
from quantised_kernels.calls import FLOATS, FP8

from .operations import CPU

pytestmark = pytest.mark.slow

CASES = [
    *(("every_value_is_rounded_to_fp8_as_the_reference_does", a, b) for a in FLOATS for b in FP8),
    *(("every_value_is_rounded_stochastically_as_the_reference_does", 128, fp8) for fp8 in FP8),
    *(
        ("row_that_is_too_long_to_keep_is_rotated_and_multiplied", activation)
        for activation in (None, "rms_norm", "swiglu")
    ),
    ("every_bfloat16_quotient_gives_the_references_code",),
    ("row_with_nan_or_infinity_spoils_its_own_results_alone",),
    ("plain_int8_product_is_exact_over_many_tiles",),
    ("rope_rotates_the_parts_of_a_fused_projection_in_place",),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_edge_case(gpu, case):
    name, *parameters = case
    getattr(on_any_device, f"test_{name}")(*parameters, CPU)
    assert gpu.executed
